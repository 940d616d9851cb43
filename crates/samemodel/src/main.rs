//! The `samemodel` command.
fn main() {}
