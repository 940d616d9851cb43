//! Works out the layout of each Hugging Face tensor from the architecture, and from which tensors a file has fused.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_tensor::model::Item;

use super::Conversion;
use super::layout::{Layout, Member};
use super::places::Places;
use crate::loaders::llama_cpp::{EMBEDDING, steps};
use crate::mapping::{Misfit, Op, Pattern};

/// The GGUF model's tensors by name, each with its slot.
pub type Stored<'m> = HashMap<&'m str, (usize, &'m Item)>;

impl Conversion<'_> {
    pub(super) fn size(&self, key: &str) -> Option<serde_json::Value> {
        self.sizes.get(key).map(|&size| if size.fract() == 0.0 { (size as i64).into() } else { size.into() })
    }

    /// How `name` is stored: by itself, in parts, or as the first part of a whole. If a size is not known, says which.
    pub(super) fn layout(&self, name: &str, places: &Places, stored: &Stored) -> Option<(Layout, Option<Misfit>)> {
        let own = [name.to_owned()];
        if stored.contains_key(name) {
            return self.layout_of(&own, Ok(Vec::new()), &own, places, stored);
        }
        let module = name.rsplit('.').nth(1)?;
        // A part with a dot has an ending of its own.
        let sibling = |other: &String| match name.split_once(module).filter(|_| other.contains('.')) {
            Some((parent, _)) => format!("{parent}{other}"),
            None => name.replace(module, other),
        };
        self.architecture.fusions.iter().find_map(|fusion| {
            let (whole, parts, axis) =
                (sibling(&fusion.whole), fusion.parts.iter().map(sibling).collect_vec(), fusion.axis);
            // A tensor may be linked only once.
            if module == fusion.whole && parts.iter().all(|part| !places.contains_key(part)) {
                let length = |part: &String| stored.get(&**part)?.1.tensor()?.shape().get(axis as usize).copied();
                let cut = match &fusion.steps {
                    Some(steps) => steps::ops(steps, &|key| self.size(key)),
                    None => {
                        Ok(vec![Op::Split { axis, sizes: parts.iter().map(|it| length(it).unwrap_or(1)).collect() }])
                    }
                };
                self.layout_of(&own, cut, &parts, places, stored)
            } else if module == fusion.parts[0]
                && fusion.steps.is_none()
                && !places.contains_key(&whole)
                && parts.iter().all(|part| !stored.contains_key(&**part))
            {
                self.layout_of(&parts, Ok(vec![Op::Concatenate { axis }]), &[whole], places, stored)
            } else {
                None
            }
        })
    }

    /// `None` unless all the tensors are there, and experts are numbered from 0 without a gap.
    fn layout_of(
        &self,
        members: &[String],
        fusion: Result<Vec<Op>, Misfit>,
        tensors: &[String],
        places: &Places,
        stored: &Stored,
    ) -> Option<(Layout, Option<Misfit>)> {
        let gguf_slots = tensors.iter().map(|name| Some(stored.get(&**name)?.0)).collect::<Option<_>>()?;
        let mut unsized_by = None;
        let mut sized = |ops: Result<Vec<Op>, Misfit>| ops.map_err(|why| unsized_by = Some(why)).unwrap_or_default();
        let mut layout = Layout { members: Vec::new(), fusion: sized(fusion), change: None, gguf_slots };
        for name in members {
            let holders = places.get(name)?;
            let is_stack = holders.keys().any(Option::is_some);
            if is_stack && !holders.keys().zip(0..).all(|(expert, number)| *expert == Some(number)) {
                return None;
            }
            let (mut changes, ops): (Vec<_>, _) = sized(self.ops(name)).into_iter().partition(Op::changes_values);
            if std::mem::replace(&mut layout.change, changes.pop()) != layout.change && !layout.members.is_empty() {
                return None;
            }
            layout.members.push(Member {
                name: name.clone(),
                slots: holders.values().copied().collect(),
                is_stack,
                ops,
            });
        }
        Some((layout, unsized_by))
    }

    /// An adapter's B has the rows of its weight, and its A the columns.
    fn ops(&self, name: &str) -> Result<Vec<Op>, Misfit> {
        let Some((weight, factor)) = name.rsplit_once(".lora_") else { return self.ops_of_weight(name) };
        let ops =
            self.ops_of_weight(weight).map_err(|why| format!("{why}. Put the base model's config.json beside it"))?;
        if !ops.iter().all(|op| matches!(op, Op::Deinterleave { axis: 0, .. } | Op::Regroup { axis: 0, .. })) {
            return Err(format!("the layout of {weight} is not known for an adapter"));
        }
        Ok(match factor {
            "a" if weight == EMBEDDING => vec![Op::Transpose { axes: [0, 1] }],
            "a" => Vec::new(),
            _ => ops,
        })
    }

    fn ops_of_weight(&self, name: &str) -> Result<Vec<Op>, Misfit> {
        let fits = |pattern: &str| Pattern::parse(pattern).is_ok_and(|pattern| pattern.bind(name).is_some());
        let found = self.architecture.steps.iter().filter(|(it, _)| fits(it)).max_by_key(|(it, _)| it.len());
        steps::ops(found.map_or(&[], |(_, steps)| steps), &|key| self.size(key))
    }
}
