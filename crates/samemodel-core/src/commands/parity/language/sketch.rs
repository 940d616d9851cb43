//! A distribution over tokens, reduced to the likeliest and the sum of all others.

use std::io::{self, Read, Write};

use itertools::{EitherOrBoth, Itertools};

/// Lumping the other tokens together can only make a divergence smaller, and hardly does.
const KEPT: usize = 1024;
/// Stands in for the logarithm of 0, which a token outside the vocabulary has.
const IMPOSSIBLE: f32 = -200.0;
/// The id under which all other tokens are listed.
const OTHERS: u32 = u32::MAX;

/// Empty if the runner withheld the position.
pub struct Sketch {
    pub likeliest: u32,
    /// Log-probabilities, in the order of their ids.
    tokens: Vec<(u32, f32)>,
}

impl Sketch {
    /// Keeps the tokens that `like` has, so that the two can be compared.
    pub fn of_logits(logits: &[f64], like: Option<&Self>) -> Self {
        let (likeliest, most) = (logits.iter().zip(0..).map(|(&logit, id)| (id, logit)))
            .fold((0, f64::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best });
        let log_sum = most + logits.iter().map(|logit| (logit - most).exp()).sum::<f64>().ln();
        let ids = match like {
            Some(like) => like.tokens.iter().map(|it| it.0).filter(|id| *id != OTHERS).collect(),
            None => likeliest_of(logits),
        };
        let exact = ids.iter().map(|&id| logits.get(id as usize).unwrap_or(&f64::NEG_INFINITY) - log_sum);
        Self::new(likeliest, ids.iter().copied().zip(exact).collect())
    }

    pub fn of_likeliest(tokens: &[(u32, f32)]) -> Self {
        let Some((likeliest, _)) = tokens.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
            return Self { likeliest: 0, tokens: Vec::new() };
        };
        Self::new(*likeliest, tokens.iter().map(|&(id, it)| (id, f64::from(it))).sorted_by_key(|it| it.0).collect())
    }

    fn new(likeliest: u32, tokens: Vec<(u32, f64)>) -> Self {
        let others = (1.0 - tokens.iter().map(|it| it.1.exp()).sum::<f64>()).max(1e-12).ln();
        // Unlike `max`, `clamp` keeps a NaN.
        let all = tokens.into_iter().chain([(OTHERS, others)]).map(|(id, it)| (id, (it as f32).clamp(IMPOSSIBLE, 0.0)));
        Self { likeliest, tokens: all.collect() }
    }

    pub fn is_withheld(&self) -> bool {
        self.tokens.len() < 2
    }

    pub fn has_nan(&self) -> bool {
        self.tokens.iter().any(|it| it.1.is_nan())
    }

    /// A lower bound on the Kullback-Leibler divergence of `other` from this one.
    pub fn divergence(&self, other: &Self) -> f64 {
        if self.has_nan() || other.has_nan() {
            return f64::INFINITY;
        }
        // No term is negative, so any may be left out, and rounding counts only in the second order.
        let term = |p: f32, q: f32| f64::from(p).exp() * (f64::from(q - p).exp_m1() - f64::from(q - p));
        let is_aligned = self.tokens.iter().map(|it| it.0).eq(other.tokens.iter().map(|it| it.0));
        // Lists differ only if each holds its side's likeliest. So an unlisted token is no likelier than any listed.
        let [our_least, their_least] =
            [self, other].map(|it| it.tokens.iter().rev().skip(1).map(|it| it.1).fold(0.0, f32::min));
        let terms = self.tokens.iter().merge_join_by(&other.tokens, |a, b| a.0.cmp(&b.0)).map(|pair| match pair {
            EitherOrBoth::Both(&(OTHERS, _), _) if !is_aligned => 0.0,
            EitherOrBoth::Both(&(_, p), &(_, q)) => term(p, q),
            EitherOrBoth::Left(&(_, p)) => term(p, p.min(their_least)),
            EitherOrBoth::Right(&(_, q)) => term(q.min(our_least), q),
        });
        terms.sum()
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let words = self.tokens.iter().flat_map(|&(id, it)| [id, it.to_bits()]);
        let words = [self.likeliest, self.tokens.len() as u32].into_iter().chain(words);
        out.write_all(words.map(u32::to_le_bytes).collect_vec().as_flattened())
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut words = |count| {
            let mut words = vec![[0; 4]; count];
            from.read_exact(words.as_flattened_mut()).map(|()| words.into_iter().map(u32::from_le_bytes).collect_vec())
        };
        let head = words(2)?;
        let tokens =
            words(2 * head[1] as usize)?.as_chunks().0.iter().map(|&[id, it]| (id, f32::from_bits(it))).collect();
        Ok(Self { likeliest: head[0], tokens })
    }
}

fn likeliest_of(logits: &[f64]) -> Vec<u32> {
    let mut ids = (0..logits.len() as u32).collect_vec();
    if ids.len() > KEPT {
        ids.select_nth_unstable_by(KEPT, |&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        ids.truncate(KEPT);
    }
    ids.sort_unstable();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(ours: &[f64], theirs: &[f64]) -> f64 {
        let source = Sketch::of_logits(ours, None);
        source.divergence(&Sketch::of_logits(theirs, Some(&source)))
    }

    #[test]
    fn a_small_vocabulary_gives_the_whole_divergence() {
        let expected = 0.5 * (0.5f64 / 0.9).ln() + 0.5 * (0.5f64 / 0.1).ln();
        assert!((between(&[3.0, 3.0], &[9f64.ln(), 0.0]) - expected).abs() < 1e-6);
        assert!(between(&[1.0, 2.0], &[101.0, 102.0]) < 1e-13);
        assert_eq!(between(&[1.0, 2.0], &[1.0, f64::NAN]), f64::INFINITY);
    }

    #[test]
    fn a_token_that_was_not_kept_shows_when_it_becomes_likely() {
        let ours = (0..3000).map(|id| -f64::from(id) / 10.0).collect_vec();
        let mut theirs = ours.clone();
        theirs[2999] = 5.0;
        assert!(between(&ours, &theirs) > 2.0);
    }

    #[test]
    fn lists_with_no_token_in_common_are_far_apart() {
        let [ours, theirs] = [0, 2].map(|id| Sketch::of_likeliest(&[(id, -0.1), (id + 1, -5.0)]));
        assert!(ours.divergence(&theirs) > 3.0);
    }
}
