//! Compares what two models predict at each position of the same token ids.
//!
//! Logits are reduced to sketches as they come, and those wait in a temporary file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};

use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names::figure;
use samemodel_tensor::model::Region;

use super::layers::Layers;
use super::measurement::Probe;
use super::sequences::Case;
use super::sides::{self, Side};
use super::sketch::Sketch;
use super::stages::Stage;
use crate::report::Distance;
use crate::runners::language::{ModelRunner, Prediction};

const PLACES_SHOWN: usize = 3;
const CONTEXT_SHOWN: usize = 6;

pub struct Predictions {
    cases: Vec<Case>,
}

/// One position, in two runs.
struct Place<'a> {
    case: &'a Case,
    position: usize,
    divergence: f64,
    likeliest: [u32; 2],
}

impl Predictions {
    pub fn new(cases: Vec<Case>) -> Self {
        Self { cases }
    }

    fn positions(&self) -> impl Iterator<Item = (&Case, usize)> {
        self.cases.iter().flat_map(|case| (case.sequence.start..case.sequence.ids.len()).map(move |at| (case, at)))
    }

    /// Leaves out those that a runner withheld.
    fn places<'a>(&'a self, runs: [&'a File; 2]) -> Result<impl Iterator<Item = Result<Place<'a>>>> {
        let (mut from, mut to) = (rewound(runs[0])?, rewound(runs[1])?);
        let place = move |(case, position)| {
            let [from, to] = [Sketch::read(&mut from).map_err(failed)?, Sketch::read(&mut to).map_err(failed)?];
            let place = || Place {
                case,
                position,
                divergence: from.divergence(&to),
                likeliest: [from.likeliest, to.likeliest],
            };
            Ok((!from.is_withheld() && !to.is_withheld()).then(place))
        };
        Ok(self.positions().map(place).filter_map(Result::transpose))
    }
}

impl Probe for Predictions {
    type Outputs = File;

    const STAGE: Stage = Stage::Logits;
    const MEASURE: &str = "KL";
    const FLAG: &str = "--max-kl";
    const POWER: i32 = 2;

    fn run(
        &self,
        runner: &mut dyn ModelRunner,
        source: Option<&File>,
        layers: &mut Layers,
        on_progress: &dyn Fn(usize, usize),
    ) -> Result<File> {
        let mut out = BufWriter::new(tempfile::tempfile().map_err(failed)?);
        let mut source = source.map(rewound).transpose()?;
        let (mut done, all, label) = (0, self.positions().count(), runner.facts().label.clone());
        let nonsense = |what: &str| Fault::error(Code::RunFails, format!("{label} gave {what}."));
        on_progress(done, all);
        for Case { name, sequence } in &self.cases {
            let (mut withheld, wanted) = (0, sequence.ids.len() - sequence.start);
            let end = done + wanted;
            runner.predict(sequence, &mut |prediction| {
                let mut read_source = |rows: usize| -> Result<Vec<Option<Sketch>>> {
                    if done + rows > end {
                        return Err(nonsense("more predictions than there are positions"));
                    }
                    (0..rows).map(|_| source.as_mut().map(Sketch::read).transpose().map_err(failed)).collect()
                };
                let sketches = match prediction {
                    Prediction::Layer(layer, state) => {
                        layers.push((name, layer, state));
                        return Ok(());
                    }
                    Prediction::Likeliest(tokens) => read_source(1).map(|_| vec![Sketch::of_likeliest(&tokens)])?,
                    Prediction::Logits(logits) => {
                        let &[rows, width @ 1..=u64::MAX] = logits.shape() else {
                            return Err(nonsense("misshapen logits"));
                        };
                        let (like, values) =
                            (read_source(rows as usize)?, logits.read_f64(&Region::whole(&[rows, width]))?);
                        let rows = values.par_chunks(width as usize).zip(&like);
                        rows.map(|(row, like)| Sketch::of_logits(row, like.as_ref())).collect()
                    }
                };
                if source.is_none() && sketches.iter().any(Sketch::has_nan) {
                    return Err(Fault::error(Code::NonFinite, "The source predicts NaN, which proves nothing."));
                }
                withheld += sketches.iter().filter(|it| it.is_withheld()).count();
                done += sketches.len();
                on_progress(done, all);
                sketches.iter().try_for_each(|sketch| sketch.write(&mut out)).map_err(failed)
            })?;
            if done < end || withheld * 4 > wanted * 3 {
                return Err(nonsense("no log-probabilities for some or all of the positions"));
            }
        }
        out.into_inner().map_err(|error| failed(error.into_error()))
    }

    fn distances(&self, from: &File, to: &File) -> Result<Vec<Distance>> {
        let mut distances = self.cases.iter().map(|case| case.name).dedup().map(Distance::new).collect_vec();
        for place in self.places([from, to])? {
            let Place { case, divergence, likeliest: [ours, theirs], .. } = place?;
            let own = distances.iter_mut().filter(|it| it.case == case.name);
            own.for_each(|it| it.add(divergence, Some(ours == theirs)));
        }
        Ok(distances)
    }

    fn worst_places(&self, runs: [&File; 2], sides: &mut [Side; 2]) -> Result<Option<String>> {
        let by_divergence = |a: &Place, b: &Place| a.divergence.total_cmp(&b.divergence);
        let worst = self.places(runs)?.process_results(|all| all.k_largest_by(PLACES_SHOWN, by_divergence))?;
        let mut described = Vec::new();
        for Place { case, position, divergence, likeliest } in worst {
            let before = &case.sequence.ids[(position + 1).saturating_sub(CONTEXT_SHOWN)..=position];
            let (before, next) = (sides::spelled(sides, before)?.concat(), sides::spelled(sides, &likeliest)?);
            let next = next.iter().dedup().map(|it| format!("{it:?}")).join(" against ");
            described.push(format!("after {before:?} (KL {}, likeliest {next})", figure(divergence)));
        }
        Ok(Some(format!("They disagree most {}.", described.join("; "))))
    }
}

fn rewound(mut file: &File) -> Result<BufReader<&File>> {
    file.rewind().map(|()| BufReader::new(file)).map_err(failed)
}

fn failed(error: io::Error) -> Fault {
    Fault::io("The temporary folder", &error)
}
