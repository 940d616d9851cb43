//! The dynamic axes of two graphs' inputs, and the sizes to try for them.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::Dims;
use samemodel_tensor::model::graph::{Dim, ValueInfo};

use super::{Attempt, ROUNDS};
use crate::runners::Program;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Each axis has a size of its own, which shows two that were confused.
    Distinct,
    /// For axes that must agree although their names differ.
    Equal,
    /// A standard image, or a second of sound.
    Large,
    /// For a short table of positions.
    Short,
    Tiny,
}

/// A guess from an axis's place and name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Batch,
    Channels,
    Pixels,
    Samples,
    Tokens,
    PastTokens,
    /// Past and new tokens together.
    AllTokens,
}

impl Role {
    fn of(input: &ValueInfo, at: usize, rank: usize, name: &str) -> Self {
        let has = |word| name.to_lowercase().contains(word);
        let is_float = input.declared_dtype().is_some_and(|dtype| dtype.float().is_some());
        let is_cache = ["past", "cache", "mask"].iter().any(|word| input.name.contains(word));
        match at {
            _ if has("total") || has("past") && has("+") => Self::AllTokens,
            _ if has("past") && at > 0 => Self::PastTokens,
            _ if has("channel") => Self::Channels,
            0 if has("batch") || !["seq", "time", "frame"].into_iter().any(has) => Self::Batch,
            2.. if rank >= 4 && !is_cache => Self::Pixels,
            _ if is_float && !is_cache => Self::Samples,
            _ => Self::Tokens,
        }
    }

    fn sizes(self, scale: Scale) -> [u64; ROUNDS] {
        match (self, scale) {
            (Self::Batch, _) => [3, 2, 1],
            (Self::Channels, Scale::Tiny) => [1; ROUNDS],
            (Self::Channels, _) => [3; ROUNDS],
            (Self::Pixels, Scale::Large) => [224; ROUNDS],
            (Self::Pixels, Scale::Short) => [32, 256, 384],
            (Self::Pixels, Scale::Distinct | Scale::Equal) => [64, 96, 128],
            (Self::Samples, Scale::Large) => [16_000, 8_000, 24_000],
            (Self::PastTokens, _) => [2, 6, 4],
            (_, Scale::Short) => [5, 11, 16],
            (_, Scale::Tiny) => [2, 3, 4],
            _ => [5, 19, 131],
        }
    }
}

struct Axis {
    name: String,
    /// The reference's name for it.
    alias: Option<String>,
    role: Role,
    /// It belongs to an input that goes with the tokens, such as a mask.
    follows: bool,
    /// The size at which one of the two graphs fixes it.
    pinned: Option<u64>,
}

impl Axis {
    /// Exporters that are given no name number an input's first axis, and all such axes are the one batch.
    fn is_named_as_batch(&self) -> bool {
        self.name.to_lowercase().contains("batch") || self.name.contains(['_', '['])
    }
}

enum Extent {
    Fixed(u64),
    Of(usize),
}

pub struct Axes {
    axes: Vec<Axis>,
    inputs: Vec<(String, Vec<Extent>)>,
}

#[derive(Clone, PartialEq)]
pub struct Sizes {
    of_axes: Vec<u64>,
    pub(super) shapes: Vec<(String, Dims)>,
    /// The number of tokens.
    pub(super) length: u64,
}

/// An axis that was tried at one size only.
pub struct Unvaried<'a> {
    pub name: &'a str,
    pub size: u64,
    /// One graph fixes it, or it is an image's, which exporters often declare dynamic for a model of one size.
    pub is_excused: bool,
}

impl Axes {
    pub fn of([reference, model]: [&Program; 2]) -> Result<Self> {
        let mut found = Self { axes: Vec::new(), inputs: Vec::new() };
        for input in model.graph.required_inputs() {
            let shapes = input.declared_shape().zip(reference.input(&input.name).and_then(ValueInfo::declared_shape));
            let Some((ours, theirs)) = shapes else {
                let message = format!("No inputs can be made up for {input}, which has no shape. Pass --inputs.");
                return Err(Fault::error(Code::NoInputs, message));
            };
            let clash = |dims: (&Dim, &Dim)| matches!(dims, (Dim::Fixed(one), Dim::Fixed(other)) if one != other);
            if ours.len() != theirs.len() || ours.iter().zip(theirs).any(clash) {
                return Err(model.misfit(format_args!("{} No {} fits both models", reference.signature(), input.name)));
            }
            let extents = (0..ours.len()).map(|at| found.extent(input, at, ours.len(), [&ours[at], &theirs[at]]));
            let extents = extents.collect();
            found.inputs.push((input.name.clone(), extents));
        }
        Ok(found)
    }

    fn extent(&mut self, input: &ValueInfo, at: usize, rank: usize, dims: [&Dim; 2]) -> Extent {
        let name = match dims {
            [Dim::Fixed(size), Dim::Fixed(_)] => return Extent::Fixed(*size),
            [Dim::Symbolic(name), _] | [_, Dim::Symbolic(name)] => name.clone(),
            _ => format!("{}[{at}]", input.name),
        };
        let alias = if let Dim::Symbolic(alias) = dims[1] { Some(alias.clone()) } else { None };
        let is_same = |axis: &Axis| axis.name == name || alias.is_some() && axis.alias == alias;
        let index = self.axes.iter().position(is_same).unwrap_or_else(|| {
            let follows = ["mask", "type", "position", "segment"].iter().any(|word| input.name.contains(word));
            self.axes.push(Axis { role: Role::of(input, at, rank, &name), name, alias, follows, pinned: None });
            self.axes.len() - 1
        });
        if let [Dim::Fixed(size), _] | [_, Dim::Fixed(size)] = dims {
            self.axes[index].pinned = Some(*size);
        }
        Extent::Of(index)
    }

    pub fn sizes(&self, round: usize, Attempt { scale, .. }: Attempt) -> Sizes {
        let own_size = |(index, axis): (usize, &Axis)| {
            let step = match axis.role {
                _ if axis.follows => 0,
                Role::Batch if scale == Scale::Distinct && !axis.is_named_as_batch() => 1,
                Role::Pixels if scale == Scale::Distinct => 32,
                Role::Tokens | Role::Samples if scale == Scale::Distinct => 2,
                _ => 0,
            };
            let earlier = self.axes[..index].iter().filter(|it| it.role == axis.role && !it.follows).count() as u64;
            // An axis that is pinned may be known to other inputs by other names.
            let kin = self.axes.iter().filter(|other| other.role == axis.role && scale != Scale::Distinct);
            let pinned = axis.pinned.or_else(|| kin.filter_map(|other| other.pinned).next());
            pinned.unwrap_or(axis.role.sizes(scale)[round] + step * earlier)
        };
        let own = self.axes.iter().enumerate().map(own_size).collect_vec();
        let first = |roles: &[Role]| self.axes.iter().position(|axis| roles.contains(&axis.role)).map(|at| own[at]);
        let length = first(&[Role::Tokens, Role::Samples]).unwrap_or(1);
        let size = |(axis, &size): (&Axis, &u64)| match axis.role {
            _ if axis.pinned.is_some() => size,
            Role::AllTokens => length.saturating_add(first(&[Role::PastTokens]).unwrap_or_default()),
            _ => self.evaluate(&axis.name, &own).unwrap_or(size),
        };
        let of_axes = self.axes.iter().zip(&own).map(size).collect_vec();
        let resolve = |extent: &Extent| match *extent {
            Extent::Fixed(size) => size,
            Extent::Of(axis) => of_axes[axis],
        };
        let shapes = self.inputs.iter().map(|(name, extents)| (name.clone(), extents.iter().map(resolve).collect()));
        Sizes { shapes: shapes.collect(), of_axes, length }
    }

    /// The dynamo exporter names an axis by its formula, such as `2*s0 + s1`.
    fn evaluate(&self, formula: &str, sizes: &[u64]) -> Option<u64> {
        let factor = |word: &str| {
            self.axes.iter().position(|axis| axis.name == word).map(|at| sizes[at]).or_else(|| word.parse().ok())
        };
        let term = |term: &str| term.split('*').try_fold(1u64, |product, it| product.checked_mul(factor(it.trim())?));
        formula.split('+').try_fold(0u64, |sum, it| sum.checked_add(term(it)?))
    }

    /// Such as `batch=3,sequence=5`.
    pub fn describe(&self, sizes: &Sizes) -> String {
        let telling = self.axes.iter().zip(&sizes.of_axes).unique_by(|(axis, size)| (axis.role, **size));
        telling.map(|(axis, size)| format!("{}={size}", axis.name)).join(",")
    }

    pub fn batch_size(&self, name: &str, sizes: &Sizes) -> Option<u64> {
        self.axes.iter().position(|axis| axis.name == name && axis.role == Role::Batch).map(|at| sizes.of_axes[at])
    }

    pub fn is_any_pinned(&self) -> bool {
        self.axes.iter().any(|axis| axis.pinned.is_some())
    }

    pub fn channels(&self) -> impl Iterator<Item = &str> {
        self.axes.iter().filter(|axis| axis.role == Role::Channels).map(|axis| axis.name.as_str())
    }

    pub fn unvaried(&self, tried: &[Sizes]) -> Vec<Unvaried<'_>> {
        let varying = self.axes.iter().enumerate().filter(|(_, axis)| axis.role != Role::Channels);
        let unvaried = varying.filter_map(|(at, axis)| {
            let size = tried.iter().map(|sizes| sizes.of_axes[at]).all_equal_value().ok()?;
            let is_pinned = self.axes.iter().any(|other| other.role == axis.role && other.pinned == Some(size));
            Some(Unvaried { name: &axis.name, size, is_excused: is_pinned || axis.role == Role::Pixels })
        });
        unvaried.collect()
    }
}
