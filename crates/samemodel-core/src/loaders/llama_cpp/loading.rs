//! The keys and tensors that llama.cpp reads for each architecture, as `tools/make_gguf_tables.py` recorded them.

use std::collections::BTreeSet;

use foldhash::HashMap;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use crate::loaders::formula::Formula;
use crate::table::Table;

pub static LOADING: Table<Loading> = Table::new(include_str!("../../../data/gguf/loading.tsv"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loading {
    /// The keys without which it refuses a file. One that starts with a slash lacks the architecture's prefix.
    pub needs: Vec<String>,
    /// The other keys that it reads.
    reads: Vec<String>,
    tensors: Vec<Demand>,
}

/// In formulas, `$@name` is whether the file holds that tensor, and `#0` is the layer.
#[derive(Deserialize)]
#[serde(untagged)]
enum Demand {
    Tensor {
        name: String,
        /// Innermost first.
        shape: Vec<Formula>,
        #[serde(default)]
        optional: bool,
    },
    Choice {
        when: Formula,
        then: Vec<Demand>,
        otherwise: Vec<Demand>,
    },
    Refusal {
        refuses: Formula,
    },
}

/// What llama.cpp meets in a file.
#[derive(Default)]
pub struct Outcome {
    pub missing: BTreeSet<String>,
    /// Wrong shapes and refused settings, each as a sentence.
    pub misfits: BTreeSet<String>,
    /// The tensors that it may ask for.
    pub wanted: BTreeSet<String>,
}

impl Loading {
    pub fn reads(&self, key: &str) -> bool {
        self.needs.iter().chain(&self.reads).any(|read| read == key)
    }

    /// `shapes` is `None` for a tensor that cannot be read.
    pub fn load(
        &self,
        shapes: &HashMap<&str, Option<&[u64]>>,
        layers: u64,
        value: &dyn Fn(&str) -> Option<Value>,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        (0..layers).for_each(|layer| outcome.absorb(Layer { shapes, layer, value }.load(&self.tensors)));
        outcome
    }
}

impl Outcome {
    fn absorb(&mut self, other: Self) {
        self.missing.extend(other.missing);
        self.misfits.extend(other.misfits);
        self.wanted.extend(other.wanted);
    }
}

struct Layer<'a> {
    shapes: &'a HashMap<&'a str, Option<&'a [u64]>>,
    layer: u64,
    value: &'a dyn Fn(&str) -> Option<Value>,
}

impl Layer<'_> {
    fn name(&self, pattern: &str) -> String {
        pattern.replace("{n}", &self.layer.to_string())
    }

    fn setting(&self, key: &str) -> Option<Value> {
        match key.strip_prefix('@') {
            Some(tensor) => Some(self.shapes.contains_key(&*self.name(tensor)).into()),
            None => match (self.value)(key)? {
                Value::Array(of_each) => of_each.get(self.layer as usize).cloned(),
                value => Some(value),
            },
        }
    }

    fn evaluate(&self, formula: &Formula) -> Option<Value> {
        formula.evaluate(&|key| self.setting(key), &[self.layer])
    }

    fn holds(&self, condition: &Formula) -> Option<bool> {
        self.evaluate(condition).map(|it| it != false && it != 0)
    }

    fn load(&self, demands: &[Demand]) -> Outcome {
        let mut outcome = Outcome::default();
        for demand in demands {
            match demand {
                Demand::Tensor { name, shape, optional } => {
                    let name = self.name(name);
                    match self.shapes.get(&*name) {
                        None if !optional => _ = outcome.missing.insert(name),
                        None => {}
                        Some(held) => {
                            outcome.misfits.extend(held.and_then(|held| self.misfit(&name, held, shape)));
                            outcome.wanted.insert(name);
                        }
                    }
                }
                Demand::Refusal { refuses } if self.holds(refuses) == Some(true) => {
                    let stated = |key| format!("{key} is {}", self.setting(key).unwrap_or("not set".into()));
                    let settings = refuses.settings().unique().map(stated).join(" and ");
                    outcome.misfits.insert(format!("llama.cpp refuses a file in which {settings}"));
                }
                Demand::Refusal { .. } => {}
                Demand::Choice { when, then, otherwise } => outcome.absorb(self.choose(when, [then, otherwise])),
            }
        }
        outcome
    }

    /// Where the condition is not known, the file gets the benefit of the doubt.
    fn choose(&self, when: &Formula, branches: [&[Demand]; 2]) -> Outcome {
        if let Some(holds) = self.holds(when) {
            return self.load(branches[usize::from(!holds)]);
        }
        let mut both = branches.map(|branch| self.load(branch));
        both.sort_by_key(|it| (!it.missing.is_empty() || !it.misfits.is_empty(), usize::MAX - it.wanted.len()));
        let [mut best, other] = both;
        best.wanted.extend(other.wanted);
        best
    }

    fn misfit(&self, name: &str, held: &[u64], wanted: &[Formula]) -> Option<String> {
        let mut lengths = held.iter().rev().copied();
        for formula in wanted {
            let (length, size) = (lengths.next().unwrap_or(1), self.evaluate(formula).and_then(|it| it.as_u64()));
            if let Some(size) = size.filter(|size| *size != length) {
                let keys = formula.settings().map(|key| if key == "tokens" { "the number of tokens" } else { key });
                let keys = keys.unique().join(" and ");
                let source = if keys.is_empty() { String::new() } else { format!(", from {keys}") };
                return Some(format!("{name} is {held:?}, but llama.cpp expects {size} in place of {length}{source}"));
            }
        }
        let rank = wanted.len();
        lengths.any(|length| length != 1).then(|| format!("{name} is {held:?}, but llama.cpp expects {rank} axes"))
    }
}
