//! Python's pickle format, read as inert data: a call is recorded and never made.

mod heap;
mod latin1;
mod machine;

pub use heap::{Heap, Instance, Node, Object};
pub use machine::load;
