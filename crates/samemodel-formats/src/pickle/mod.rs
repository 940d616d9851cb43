//! Python's pickle format, read as inert data: a call is recorded and never made.

mod fetches;
mod heap;
mod latin1;
mod machine;
mod memo;

pub use heap::{Heap, Instance, Node, Object};
pub use machine::{load, load_folding};
