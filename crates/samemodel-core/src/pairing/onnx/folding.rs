//! Matches a BatchNorm, or a scale and shift for each channel, that was folded into the convolution or Gemm before it.

use std::cmp::Reverse;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Comparison;
use samemodel_tensor::model::{BatchNorm, Dtype, Region, Tensor, squeezed};

use super::directory::{join, split};
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::mapping::term::Term;
use crate::report::{Finding, Verdict};

/// Epsilon is in neither file. These are the defaults of PyTorch, Keras, Chainer and others, the most common first.
const EPSILONS: [f64; 9] = [1e-5, 1e-3, 1e-4, 1.001e-5, 2e-5, 1e-6, 1e-2, 1e-7, 1e-8];
const SHIFTS: [&str; 3] = ["bias", "shift", "beta"];
/// How many BatchNorms, ranked by name similarity, are tried for one layer.
const NEAREST: usize = 8;
/// How many values of each channel are sampled to choose epsilon.
const SAMPLED: u64 = 4;

pub fn may_be_folded(usage: &InitializerUse) -> bool {
    ["Conv", "ConvTranspose", "Gemm"].contains(&usage.op())
}

/// A BatchNorm or a scale of the other model that no node of the graph reads.
struct Norm<'m> {
    module: &'m str,
    /// The holders of its variance and scale, then of its mean and shift.
    holders: [Vec<usize>; 2],
    vectors: BatchNorm,
    /// A scale is a BatchNorm of mean 0 and variance 1, with no epsilon.
    is_scale: bool,
}

#[derive(Clone, Copy)]
struct Fold {
    usage: usize,
    weight: usize,
    bias: Option<usize>,
    norm: usize,
    /// `None` if no epsilon fits.
    epsilon: Option<f64>,
    /// The type to which the model was cast before the fold, as by `.half()`.
    cast: Option<Dtype>,
}

impl<'m> Tracer<'_, 'm> {
    pub fn follow_folds(&mut self) -> Result<()> {
        let open = self.open_holders();
        let norms = open.iter().filter_map(|&at| self.norm(at).or_else(|| self.scale(at))).collect_vec();
        // For each layer: the fold that its values fit, and the fold that the names suggest.
        let mut folds: Vec<(Fold, Fold)> = Vec::new();
        for at in self.untraced().into_iter().filter(|_| !norms.is_empty()) {
            let usage = self.usage(at);
            if may_be_folded(usage) && usage.input == 1 && !self.wiring.constants[usage.constant].lists_origins() {
                folds.extend(self.search(at, &norms, &open)?);
            }
        }
        refuse_exchanges(&mut folds);
        let proved: HashSet<_> = folds.iter().filter(|(it, _)| it.epsilon.is_some()).map(|(it, _)| it.norm).collect();
        let folds = folds.into_iter().map(|(found, _)| found);
        let folds = folds.filter(|it| it.epsilon.is_some() || !proved.contains(&it.norm)).collect_vec();
        for fold in &folds {
            let is_guess = self.hinted_layer(self.usage(fold.usage)).is_none();
            self.by_content.extend(is_guess.then_some((fold.usage, fold.weight)));
            self.link_fold(fold, &norms[fold.norm]);
        }
        if let Some(dtype) = folds.iter().find_map(|fold| fold.cast) {
            let note = Finding::note(Code::Cast, format!("The model was cast to {dtype} before BatchNorm was folded."));
            self.matcher.findings.push(Finding { verdict: Some(Verdict::Close), ..note });
        }
        for group in names::group_by(&folds, |fold| fold.epsilon.map(f64::to_bits)) {
            let modules = names::summary(&group.iter().map(|fold| norms[fold.norm].module).collect_vec());
            self.matcher.findings.push(Finding::note(
                Code::Fold,
                match group[0].epsilon {
                    Some(0.0) => format!("A scale is folded into the layer before it: {modules}."),
                    Some(epsilon) => {
                        format!("BatchNorm is folded into the layer before it, with epsilon {epsilon:e}: {modules}.")
                    }
                    None => format!(
                        "Folding {modules} gives other values with every usual epsilon. The export may have stale \
                     statistics or another epsilon."
                    ),
                },
            ));
        }
        Ok(())
    }

    fn norm(&self, variance: usize) -> Option<Norm<'m>> {
        let (module, "running_var") = split(self.holder(variance).name) else { return None };
        let [scale, mean, shift] =
            ["weight", "running_mean", "bias"].map(|key| self.places.get(&*join(module, key)).copied());
        let shape = self.held(variance)?.shape();
        let vector = |at: usize| self.held(at).filter(|it| it.shape() == shape && it.dtype.float().is_some()).cloned();
        let optional = |at: Option<usize>| at.map_or(Some(None), |at| vector(at).map(Some));
        let (variances, means) = (vector(variance)?, vector(mean?)?);
        let vectors = BatchNorm {
            mean: means,
            variance: variances,
            scale: optional(scale)?,
            shift: optional(shift)?,
            epsilon: 0.0,
        };
        let holders = [[Some(variance), scale], [mean, shift]].map(|pair| pair.into_iter().flatten().collect());
        Some(Norm { module, holders, vectors, is_scale: false })
    }

    /// A layer scale or a frozen norm, with the shift that its module has beside it.
    fn scale(&self, holder: usize) -> Option<Norm<'m>> {
        let (module, key) = split(self.holder(holder).name);
        let vector = |at: usize| self.held(at)?.with_unit_axes(&squeezed(self.held(at)?.shape()));
        let scale = vector(holder).filter(|it| it.shape().len() == 1 && it.dtype.float().is_some())?;
        let is_shift = |key: &str| SHIFTS.iter().any(|it| key.contains(it));
        if is_shift(key) || self.places.contains_key(&*join(module, "running_var")) {
            return None;
        }
        let beside = SHIFTS.iter().filter_map(|key| self.places.get(&*join(module, key)).copied());
        let shift = beside
            .filter(|&it| !self.is_spoken_for(it))
            .find(|&it| vector(it).is_some_and(|it| it.shape() == scale.shape()));
        let mean = Tensor::zeros(scale.dtype, scale.shape().into());
        let (variance, epsilon) = (mean.affine(1.0, 1.0)?, 0.0);
        let vectors = BatchNorm { mean, variance, scale: Some(scale), shift: shift.and_then(vector), epsilon };
        Some(Norm { module, holders: [vec![holder], shift.into_iter().collect()], vectors, is_scale: true })
    }

    fn hinted_layer(&self, usage: &InitializerUse) -> Option<usize> {
        let by_module = || self.conventional(usage).first().copied();
        self.same_name_slot(usage).or_else(by_module).or_else(|| self.identity(usage))
    }

    /// Returns the fold that fits the layer of `at` (or the most likely one, if none does), and the most likely one.
    fn search(&self, at: usize, norms: &[Norm], open: &[usize]) -> Result<Option<(Fold, Fold)>> {
        let usage = self.usage(at);
        let Some(stored) = self.stored(usage) else { return Ok(None) };
        let hinted = self.hinted_layer(usage);
        let unhinted = || open.iter().copied().filter(|&it| self.is_anonymous(usage) && self.fits(usage, it)).collect();
        // Dynamo gives the node the BatchNorm's module.
        let named = usage.module.as_ref().and_then(|module| self.directory.find(module, "running_var").next());
        let mut likeliest = None;
        for weight in hinted.map_or_else(unhinted, |it| vec![it]) {
            let Some(held) = self.held(weight).filter(|it| it.dtype.float().is_some() && it.shape().len() > 1) else {
                continue;
            };
            let (module, axis) = (split(self.holder(weight).name).0, channel_axis(usage));
            let channels = &held.shape()[axis..=axis];
            let fitting = norms.iter().positions(|norm| {
                norm.vectors.variance.shape() == channels && named.is_none_or(|it| it == norm.holders[0][0])
            });
            let nearest = fitting
                .k_smallest_by_key(NEAREST, |&norm| (Reverse(nearness(module, norms[norm].module)), norm))
                .collect_vec();
            if nearest.is_empty() || self.agrees(held.clone(), stored)? {
                continue;
            }
            let bias = self
                .places
                .get(&*join(module, "bias"))
                .copied()
                .filter(|&it| self.held(it).is_some_and(|it| it.shape() == channels));
            let first = Fold { usage: at, weight, bias, norm: nearest[0], epsilon: None, cast: None };
            let cast = (self.tolerance.allow_rounding && stored.dtype != held.dtype).then_some(stored.dtype);
            for (cast, norm) in [None, cast].into_iter().dedup().cartesian_product(nearest) {
                let fold = Fold { norm, cast, ..first };
                if let Some(epsilon) = self.fitting_epsilon(fold, &norms[norm])? {
                    return Ok(Some((Fold { epsilon: Some(epsilon), ..fold }, first)));
                }
            }
            let is_likely = named.is_some() || usage.op() != "Gemm" && !norms[first.norm].is_scale;
            likeliest = hinted.filter(|_| is_likely).map(|_| (first, first));
        }
        Ok(likeliest)
    }

    /// Chosen on the bias and a few values of every channel. The link then compares all of the weight.
    fn fitting_epsilon(&self, fold: Fold, norm: &Norm) -> Result<Option<f64>> {
        let usage = self.usage(fold.usage);
        let Some(stored) = self.stored(usage) else { return Ok(None) };
        let stored_bias = self.wiring.beside(fold.usage, 2).and_then(|at| self.stored(self.usage(at)));
        let axis = usize::from(usage.reads_outputs_first() == Some(false)).max(channel_axis(usage));
        for &epsilon in if norm.is_scale { &[0.0] } else { &EPSILONS[..] } {
            let Some([weight, bias]) = self.folded(&Fold { epsilon: Some(epsilon), ..fold }, norm) else { continue };
            let zeros = Tensor::zeros(stored.dtype, bias.shape().into());
            if self.is_near(&bias, stored_bias.unwrap_or(&zeros), 0)? && self.is_near(&weight, stored, axis)? {
                return Ok(Some(epsilon));
            }
        }
        Ok(None)
    }

    fn is_near(&self, term: &Term, stored: &Tensor, channels: usize) -> Result<bool> {
        let Term { tensor: made, adjustment: Some(adjustment), .. } = term else { return Ok(false) };
        if made.shape() != stored.shape() || stored.dtype.float().is_none() {
            return Ok(false);
        }
        if stored.quantization.is_some() {
            return self.agrees(made.clone(), stored);
        }
        let mut region = Region::whole(made.shape());
        for (axis, length) in region.extent.iter_mut().enumerate().filter(|(axis, _)| *axis != channels) {
            *length = (*length).min(if axis < 2 { SAMPLED } else { 1 });
        }
        let [expected, actual, slack] =
            [made, stored, &adjustment.slack_in(made, stored.dtype)].map(|tensor| tensor.window(&region));
        let tolerance = self.tolerance.or_a_cast();
        let comparison = Comparison { expected: &expected, actual: &actual, slack: Some(&slack), tolerance };
        Ok(self.meter.differences(&[comparison])?.iter().all(|it| it.failing(tolerance).count == 0))
    }

    /// The folded weight, laid out as the node reads it, and the folded bias.
    fn folded(&self, fold: &Fold, norm: &Norm) -> Option<[Term; 2]> {
        let cast = |tensor: &Tensor| fold.cast.and_then(|dtype| tensor.cast(dtype)).unwrap_or_else(|| tensor.clone());
        let cast_term = |term: Term| Term { tensor: cast(&term.tensor), ..term };
        let (usage, weight, vectors) = (self.usage(fold.usage), cast_term(self.term(fold.weight)?), &norm.vectors);
        let norm = BatchNorm {
            mean: cast(&vectors.mean),
            variance: cast(&vectors.variance),
            scale: vectors.scale.as_ref().map(cast),
            shift: vectors.shift.as_ref().map(cast),
            epsilon: if norm.is_scale { 0.0 } else { fold.epsilon.unwrap_or(EPSILONS[0]) },
        };
        let zeros = Tensor::zeros(weight.tensor.dtype, norm.mean.shape().into());
        let zeros = Term { inputs: Vec::new(), steps: Vec::new(), tensor: zeros, adjustment: None };
        let bias = fold.bias.and_then(|at| self.term(at)).map_or(zeros, cast_term).folded(&norm, None);
        Some(match usage.reads_outputs_first() {
            Some(false) if weight.shape().len() == 2 => [weight.transposed()?.folded(&norm, Some(1)), bias],
            _ => [weight.folded(&norm, Some(channel_axis(usage))), bias],
        })
    }

    fn link_fold(&mut self, fold: &Fold, norm: &Norm) {
        let Some([weight, bias]) = self.folded(fold, norm) else { return };
        let mut of_weight = [&[fold.weight], &norm.holders[0][..]].concat();
        let of_bias = fold.bias.into_iter().chain(norm.holders[1].iter().copied()).collect_vec();
        let bias_use = self.wiring.beside(fold.usage, 2);
        // A fold that fits without a bias has shown that its bias is zero.
        of_weight.extend(of_bias.iter().filter(|_| bias_use.is_none() && fold.epsilon.is_some()));
        self.link_derived(fold.usage, Term { inputs: of_weight, steps: Vec::new(), ..weight });
        // A scale without a shift leaves no holder of its own in a bias.
        let inputs = if of_bias.is_empty() { norm.holders[0].clone() } else { of_bias };
        bias_use.into_iter().for_each(|at| self.link_derived(at, Term { inputs: inputs.clone(), ..bias.clone() }));
    }
}

fn channel_axis(usage: &InitializerUse) -> usize {
    usize::from(usage.node.is("ConvTranspose"))
}

/// Greater for a BatchNorm that more likely follows `layer`: `a.bn2` after `a.conv2`, and `a.4` after `a.3`.
fn nearness(layer: &str, norm: &str) -> (usize, bool, Reverse<u64>, usize) {
    let shared = layer.split('.').zip(norm.split('.')).take_while(|(a, b)| a == b).count();
    let number =
        |name: &str| names::number_spans(name).last().and_then(|span| name[span].parse::<u64>().ok()).unwrap_or(0);
    let letters = layer.bytes().zip(norm.bytes()).take_while(|(a, b)| a == b).count();
    (shared, number(norm) >= number(layer), Reverse(number(norm).abs_diff(number(layer))), letters)
}

/// A BatchNorm may have any name, but layers that swapped BatchNorms are compared with their own.
fn refuse_exchanges(folds: &mut [(Fold, Fold)]) {
    let mut hypotheses = folds.iter().positions(|(found, likeliest)| found.norm != likeliest.norm).collect_vec();
    loop {
        let taken: HashSet<_> = hypotheses.iter().map(|&at| folds[at].0.norm).collect();
        let wanted: HashSet<_> = hypotheses.iter().map(|&at| folds[at].1.norm).collect();
        let before = hypotheses.len();
        hypotheses.retain(|&at| taken.contains(&folds[at].1.norm) && wanted.contains(&folds[at].0.norm));
        if hypotheses.len() == before {
            return hypotheses.into_iter().for_each(|at| folds[at].0 = folds[at].1);
        }
    }
}
