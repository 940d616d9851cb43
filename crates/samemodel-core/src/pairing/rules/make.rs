//! Makes the tensors that the rules describe, where there is no export yet.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::glob;
use samemodel_tensor::model::{Dims, Tensor};

use super::{Rule, Rules};

/// A tensor with the ways in which a rule may spell its name. The first is the name that it keeps otherwise.
pub type Spelled = ([String; 2], Tensor);

impl Rules {
    /// Whether any rule is for a tensor of this name.
    pub fn applies_to(&self, name: &str) -> bool {
        self.rules.iter().any(|rule| rule.sources[0].bind(name).is_some())
    }

    /// A split takes the sizes of its parts from `shape_of`.
    pub fn make(&self, sources: &[Spelled], shape_of: impl Fn(&str) -> Option<Dims>) -> Result<Vec<(String, Tensor)>> {
        let is_ignored = |name: &String| self.ignore.iter().any(|pattern| glob::matches(pattern, name));
        let sources = sources.iter().filter(|(names, _)| !names.iter().any(is_ignored)).collect_vec();
        let places =
            sources.iter().enumerate().flat_map(|(at, (names, _))| names.iter().map(move |name| (&**name, at)));
        let places: HashMap<_, _> = places.collect();
        let (mut made, mut used) = (vec![Vec::new(); sources.len()], HashSet::default());
        for (at, (names, _)) in sources.iter().enumerate() {
            let Some((rule, parts, targets)) = self.rules.iter().find_map(|rule| {
                let bindings = names.iter().find_map(|name| rule.sources[0].bind(name))?;
                let others = rule.sources[1..].iter().map(|pattern| places.get(&*pattern.fill(&bindings)).copied());
                let parts = [Some(at)].into_iter().chain(others).map(|part| part.filter(|it| !used.contains(it)));
                let targets = rule.exports.iter().map(|pattern| pattern.fill(&bindings)).collect_vec();
                Some((rule, parts.collect::<Option<Vec<_>>>()?, targets))
            }) else {
                continue;
            };
            let tensors = rule.make(&parts.iter().map(|&at| &sources[at].1).collect_vec(), &targets, &shape_of);
            let refusal =
                |why| Fault::error(Code::BadRule, format!("The rule {rule} does not fit {}: {why}.", names[0]));
            made[at] = targets.into_iter().zip(tensors.map_err(refusal)?).collect();
            used.extend(parts);
        }
        for (at, ([name, _], tensor)) in sources.iter().enumerate().filter(|(at, _)| !used.contains(at)) {
            made[at].push((name.clone(), tensor.clone()));
        }
        Ok(made.into_iter().flatten().collect())
    }
}

impl Rule {
    fn make(
        &self,
        sources: &[&Tensor],
        targets: &[String],
        shape_of: impl Fn(&str) -> Option<Dims>,
    ) -> std::result::Result<Vec<Tensor>, String> {
        let is_split = targets.len() > 1 && !self.arrangement.stack;
        let shapes = targets.iter().map(|name| if is_split { shape_of(name) } else { Some(Dims::new()) });
        // Equal parts would be a guess, which a comparison under the same rule could not catch.
        let shapes: Vec<_> = shapes
            .collect::<Option<_>>()
            .ok_or("only a config.json beside the source can tell the sizes of its parts")?;
        let made = self.arrangement.apply(sources, &shapes.iter().map(|shape| &shape[..]).collect_vec())?;
        // Arithmetic widens.
        Ok(made.into_iter().map(|tensor| tensor.cast(sources[0].dtype).unwrap_or(tensor)).collect())
    }
}
