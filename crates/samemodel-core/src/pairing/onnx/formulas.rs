//! Lists the terms that an exporter may have folded into one constant, the most usual first.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dims, Dtype, Region, Tensor, squeezed};

use super::provenance::Operators;
use crate::mapping::Op;
use crate::mapping::term::Term;
use crate::report::Step;

/// How many elements of a constant are read to choose among terms. The link then compares them all.
const SAMPLED: u64 = 1024;
/// A tensor is cut into at most this many equal parts.
const MOST_PARTS: u64 = 16;
const MOST_PERMUTED_AXES: usize = 4;
/// Bounds the memory for a table of relative positions, and for the constant that is looked up in it.
const MOST_LOOKED_UP: u64 = 1 << 20;
const MOST_CHANGED_ROWS: usize = 16;
/// Some tables of positions start with two rows for padding.
pub const FIRST_POSITIONS: [u64; 2] = [0, 2];

type Function = fn([f64; 1]) -> f64;
const FUNCTIONS: [(&str, Function); 4] =
    [("exp", |[x]| x.exp()), ("sigmoid", |[x]| 1.0 / (1.0 + (-x).exp())), ("tanh", |[x]| x.tanh()), ("neg", |[x]| -x)];

/// The part of a holder that a term reads, if not all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cut {
    pub holder: usize,
    pub axis: usize,
    pub start: u64,
    pub length: u64,
    /// The length of the whole axis.
    pub of: u64,
}

#[derive(Clone)]
pub struct Formula {
    pub term: Term,
    pub cuts: Vec<Cut>,
    /// Only its values can tell it from a more usual formula of the same tensors.
    pub is_guess: bool,
}

impl Formula {
    pub fn of(term: Term) -> Self {
        Self { term, cuts: Vec::new(), is_guess: false }
    }
}

/// A constant whose formula is sought.
pub struct Target<'a> {
    pub stored: &'a Tensor,
    pub operators: Operators<'a>,
    /// For a matrix product's operand: whether a Linear layer's weight must be transposed for it.
    pub turns_linear: Option<bool>,
    /// It multiplies activations, as a norm's weight does.
    pub is_scale: bool,
    /// The type in which the exporter computed it.
    precision: Dtype,
    /// Its shape, and then that without the axes along which it repeats.
    cores: Vec<Dims>,
    region: Region,
    sample: Vec<f64>,
}

impl<'a> Target<'a> {
    /// `None` for a constant without elements.
    pub fn new(stored: &'a Tensor, operators: Operators<'a>, precision: Dtype) -> Result<Option<Self>> {
        let (shape, region) = (stored.shape(), Region::middle(stored.shape(), SAMPLED));
        if stored.elements() == 0 {
            return Ok(None);
        }
        let mut cores = vec![Dims::from_slice(shape)];
        for axis in (0..shape.len()).filter(|&axis| shape[axis] > 1) {
            let [first, second] = [0, 1].map(|start| stored.slice(axis, start, 1));
            let part = Region::middle(first.shape(), SAMPLED);
            if first.read_f64(&part)? == second.read_f64(&part)? {
                let mut core = cores[cores.len() - 1].clone();
                core[axis] = 1;
                cores.push(core);
            }
        }
        let sample = stored.read_f64(&region)?;
        Ok(Some(Self { stored, operators, turns_linear: None, is_scale: false, precision, cores, region, sample }))
    }

    /// The share of the sampled elements that `term` gives, up to a cast and `allowed`. Zeros on both sides do not
    /// count, since unrelated tensors share them.
    pub fn share(&self, term: &Term, allowed: impl Fn(f64) -> f64) -> Result<f64> {
        let Some(format) = self.stored.dtype.float().filter(|_| term.tensor.lines_up_with(self.stored)) else {
            return Ok(0.0);
        };
        let slacks = term.adjustment.as_ref().map(|it| it.slack.read_f64(&self.region)).transpose()?;
        let (mut agreeing, mut counted) = (0u32, 0u32);
        for (at, (made, &stored)) in term.tensor.read_f64(&self.region)?.into_iter().zip(&self.sample).enumerate() {
            let slack = slacks.as_ref().map_or(0.0, |slacks| slacks[at]) + format.spacing(made.abs()) + allowed(made);
            if made != 0.0 || stored != 0.0 {
                counted += 1;
                agreeing += u32::from(made == stored || (made - stored).abs() <= slack);
            }
        }
        Ok(if counted == 0 { 1.0 } else { f64::from(agreeing) / f64::from(counted) })
    }

    pub fn is_multiple_of(&self, term: &Term) -> Result<bool> {
        let Some(format) = self.stored.dtype.float().filter(|_| term.tensor.lines_up_with(self.stored)) else {
            return Ok(false);
        };
        let ratios = self.sample.iter().zip(term.tensor.read_f64(&self.region)?).map(|(stored, held)| stored / held);
        let range = ratios.filter(|ratio| !ratio.is_nan()).minmax().into_option();
        let is_near = |a: f64, b: f64| (a - b).abs() <= 8.0 * format.unit_roundoff() * a.abs();
        Ok(range.is_some_and(|(least, most)| is_near(least, most) && !is_near(least, 1.0)))
    }

    /// Whether all its elements are equal, as far as the sample shows.
    pub fn is_uniform(&self) -> bool {
        self.sample.iter().all_equal()
    }

    /// The formulas of one tensor.
    pub fn of_one(&self, term: &Term) -> Vec<Formula> {
        let operators = &self.operators;
        let apply = |term: &Term, function: Function, step| Term::computed([term], function, step, self.precision);
        // Weight norm is applied already, and accounts for the arithmetic.
        let is_plain = !operators.changes_values() || term.inputs.len() > 1;
        let mut terms = Vec::from_iter(is_plain.then(|| term.clone()));
        if self.is_scale && operators.may_have("add") {
            terms.extend(apply(term, |[x]| 1.0 + x, Step::Offset));
        }
        let mut functions = FUNCTIONS.iter().filter(|(name, _)| operators.has(name)).peekable();
        if functions.peek().is_some() {
            terms.extend(functions.try_fold(term.clone(), |term, (_, function)| apply(&term, *function, Step::Fold)));
        }
        terms.iter().flat_map(|term| self.arrangements(term)).collect()
    }

    /// The formulas that use all of `terms`, which are in their usual order.
    pub fn of_several(&self, terms: &[Term]) -> Vec<Formula> {
        let mut formulas = Vec::new();
        if self.operators.may_join() && !self.operators.changes_values() {
            let axes = 0..terms.iter().map(|term| term.shape().len() as i64).min().unwrap_or_default();
            let ops = axes.map(|axis| Op::Concatenate { axis }).chain([Op::Stack { axis: 0 }]);
            for joined in ops.filter_map(|op| Term::apply(&op, terms)) {
                formulas.extend(self.in_every_core(|core| self.layouts(&joined.clone().named(Step::Concat), core)));
            }
        }
        let [first, second] = terms else { return formulas };
        type Operation = fn([f64; 2]) -> f64;
        let operations: [(_, Operation); 2] = [("add", |[a, b]| a + b), ("mul", |[a, b]| a * b)];
        let pairs = self.arrangements(first).into_iter().cartesian_product(self.arrangements(second)).collect_vec();
        for (_, function) in operations.into_iter().filter(|(name, _)| self.operators.may_have(name)) {
            formulas.extend(pairs.iter().filter_map(|(a, b)| {
                let term = Term::computed([&a.term, &b.term], function, Step::Fold, self.precision)?;
                Some(Formula { term, cuts: [&a.cuts[..], &b.cuts].concat(), is_guess: a.is_guess || b.is_guess })
            }));
        }
        // A Linear layer on a state of zeros leaves its bias, whatever its weight.
        if !self.operators.has("mul") && (self.operators.has("linear") || self.operators.has("addmm")) {
            let bias = terms.iter().filter(|it| it.shape().len() == 1 && self.operators.has("zeros")).exactly_one();
            let inputs = terms.iter().flat_map(|it| it.inputs.iter().copied());
            let bias = bias
                .ok()
                .map(|it| Term { inputs: it.inputs.iter().copied().chain(inputs).unique().collect(), ..it.clone() });
            formulas.extend(bias.iter().flat_map(|bias| self.arrangements(bias)));
        }
        formulas
    }

    fn in_every_core(&self, formulas: impl Fn(&[u64]) -> Vec<Formula>) -> Vec<Formula> {
        let repeated = |it: Formula| Some(Formula { term: it.term.broadcast(self.stored.shape())?, ..it });
        self.cores.iter().flat_map(|core| formulas(core)).filter_map(repeated).collect()
    }

    /// `term` or a slice of it, in the constant's shape.
    fn arrangements(&self, term: &Term) -> Vec<Formula> {
        self.in_every_core(|core| {
            let (wanted, held) = (core.iter().product::<u64>(), term.tensor.elements());
            if wanted >= held {
                return self.layouts(term, core);
            }
            let mut formulas = Vec::new();
            for (axis, &of) in term.shape().iter().enumerate().filter(|(_, of)| wanted % (held / **of) == 0) {
                let length = wanted / (held / of);
                let parts = (0..of / length).map(|part| part * length).take_while(|_| of / length <= MOST_PARTS);
                let starts = parts.chain(FIRST_POSITIONS).chain([of - length]).filter(|start| start + length <= of);
                for start in starts.unique() {
                    let cuts = term.inputs.iter().map(|&holder| Cut { holder, axis, start, length, of }).collect_vec();
                    let part = term.slice(axis, start, length).map(|it| it.named(Step::Split));
                    // Any tensor has slices of some length, so one counts only if it has the constant's axes, or is a
                    // table whose rows the constant lays out as a grid.
                    let is_grid = |shape: &[u64]| matches!(shape, [_, width] if squeezed(core).len() == 3 && core.contains(width));
                    let fits = |shape: &[u64]| shape.iter().sorted().eq(squeezed(core).iter().sorted()) || is_grid(shape);
                    let part = part.filter(|it| fits(&squeezed(it.shape())));
                    let layouts = part.into_iter().flat_map(|part| self.layouts(&part, core));
                    formulas.extend(layouts.map(|it| Formula { cuts: cuts.clone(), ..it }));
                }
            }
            formulas
        })
    }

    /// All of `term`, with its axes permuted or reshaped to `shape`.
    fn layouts(&self, term: &Term, shape: &[u64]) -> Vec<Formula> {
        let (held, wanted) = (squeezed(term.shape()), squeezed(shape));
        let Some(flat) = term.reshaped(&held).filter(|it| it.tensor.elements() == shape.iter().product::<u64>()) else {
            return Vec::new();
        };
        let orders = (0..held.len()).permutations(held.len()).take_while(|_| held.len() <= MOST_PERMUTED_AXES);
        let mut orders = orders.filter(|order| order.iter().map(|&axis| &held[axis]).eq(&wanted)).collect_vec();
        if self.turns_linear.unwrap_or_else(|| self.operators.turns()) {
            orders.reverse();
        }
        let permuted = |order: &Vec<usize>| match order.is_sorted() {
            true => Some(flat.clone()),
            false => {
                let op = Op::Permute(order.iter().map(|&axis| axis as i64).collect());
                Some(Term::apply(&op, std::slice::from_ref(&flat))?.named(Step::Transpose))
            }
        };
        let mut terms = orders.iter().filter_map(permuted).collect_vec();
        match (self.turns_linear, &held[..]) {
            // A kernel that is flattened for a matrix product.
            (Some(true), [outputs, _, _, ..]) => {
                terms.extend(
                    flat.reshaped(&[*outputs, flat.tensor.elements() / outputs]).and_then(|it| it.transposed()),
                );
            }
            // A table of positions as an image, with its channels first.
            (_, [_, width]) if matches!(wanted[..], [channels, _, last] if channels == *width && last != *width) => {
                terms.extend(flat.transposed());
            }
            _ if held != wanted && (held.len() != 2 || terms.is_empty()) => terms.push(flat.clone()),
            _ => {}
        }
        let shaped = terms.iter().filter_map(|term| term.reshaped(shape));
        shaped.enumerate().map(|(at, term)| Formula { is_guess: at > 0, ..Formula::of(term) }).collect()
    }

    /// The constant as rows of a table of relative positions. The model's code computes which, so the values choose.
    pub fn of_rows(&self, table: &Term) -> Result<Vec<Formula>> {
        let (&[_, width], Some(format)) = (table.shape(), self.stored.dtype.float()) else { return Ok(Vec::new()) };
        if ![&table.tensor, self.stored].iter().all(|it| (1..=MOST_LOOKED_UP).contains(&it.elements())) {
            return Ok(Vec::new());
        }
        let key = |row: &[f64]| row.iter().map(|&value| format.round(value).to_bits()).collect_vec();
        let held = table.tensor.read_f64(&Region::whole(table.shape()))?;
        let (shape, mut formulas) = (self.stored.shape(), Vec::new());
        'axes: for axis in shape.iter().positions(|&length| length == width) {
            let order = (0..shape.len()).filter(|&it| it != axis).chain([axis]).collect_vec();
            let turned = self.stored.permuted(&order);
            let mut known: HashMap<_, u64> = held.chunks(width as usize).map(key).zip(0..).collect();
            let (most, mut rows) = (known.len() + MOST_CHANGED_ROWS, Vec::new());
            for row in turned.read_f64(&Region::whole(turned.shape()))?.chunks(width as usize) {
                let equal = |other: &[f64]| key(row).into_iter().zip(key(other)).filter(|(a, b)| a == b).count();
                let nearest = || held.chunks(width as usize).position_max_by_key(&equal).unwrap_or(0) as u64;
                rows.push(*known.entry(key(row)).or_insert_with(nearest));
                if known.len() > most {
                    continue 'axes;
                }
            }
            let back = Op::Permute((0..order.len()).sorted_by_key(|&at| order[at]).map(|at| at as i64).collect());
            let rows = table.rows(&rows).and_then(|rows| rows.reshaped(turned.shape()));
            formulas.extend(rows.and_then(|rows| Term::apply(&back, &[rows])).map(Formula::of));
        }
        Ok(formulas)
    }
}
