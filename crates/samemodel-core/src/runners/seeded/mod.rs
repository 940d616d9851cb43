//! Inputs for two models, the same on every run and machine.
//!
//! A graph does not say which sizes and values it accepts. So each round has several attempts, from the most
//! searching to the most modest, and the caller takes the first that the reference can run.

mod axes;
mod elements;

use itertools::Itertools;
use samemodel_base::fault::Result;

pub use axes::{Axes, Sizes, Unvaried};

use super::{Feed, Program};
use axes::Scale;

pub const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct Attempt {
    scale: Scale,
    /// Positive floats and tiny integers, for a model that takes a logarithm or has a table that was not found.
    is_mild: bool,
}

pub fn attempts() -> impl Iterator<Item = Attempt> {
    let scales = [Scale::Distinct, Scale::Equal, Scale::Large, Scale::Short, Scale::Tiny];
    [false, true].into_iter().cartesian_product(scales).map(|(is_mild, scale)| Attempt { scale, is_mild })
}

/// The same numbers for the reference and the model, each in its own dtypes.
pub fn feeds(programs: [&Program; 2], sizes: &Sizes, round: usize, attempt: Attempt) -> Result<[Feed; 2]> {
    let mut feeds = [Feed::new(), Feed::new()];
    for (index, (name, shape)) in sizes.shapes.iter().enumerate() {
        let dtypes = programs.map(|program| program.input(name).and_then(|input| input.declared_dtype()));
        let request = elements::Request {
            name,
            shape,
            dtypes,
            table_rows: elements::table_rows(&programs[0].graph, name),
            length: sizes.length,
            is_mild: attempt.is_mild,
            round: round as u64,
            seed: (round as u64) << 32 | index as u64,
        };
        for (feed, tensor) in feeds.iter_mut().zip(request.tensors()?) {
            feed.push((name.clone(), tensor));
        }
    }
    Ok(feeds)
}
