//! Links the tensors of a diffusers folder with those of a single file, on either side.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::names;

use super::matcher::Matcher;
use super::rules::{self, Places, Rule};
use super::slot::Side;
use crate::loaders::Class;
use crate::loaders::single_file::{Layout, Origin};
use crate::mapping::{Arrangement, Op, Pattern};

/// `loaded` has the slots of the side `folder`, each with its name in memory.
pub fn link(class: &Class, loaded: &[(&str, usize)], folder: Side, matcher: &mut Matcher) {
    let file = folder.other();
    for layout in Layout::all_of(class) {
        let stored: HashMap<&str, usize> = matcher.free(file).map(|(at, slot)| (slot.name, at)).collect();
        let origin = layout.origins(class);
        let origins = loaded.iter().filter_map(|&(name, at)| Some((origin(name)?, at))).collect_vec();
        let find = |prefix: &str, origin: &Origin| stored.get(&*format!("{prefix}{}", origin.name)).copied();
        let holds_most =
            |prefix: &&String| 2 * origins.iter().filter_map(|(it, _)| find(prefix, it)).count() > loaded.len();
        let Some(prefix) = layout.prefixes.iter().find(holds_most) else { continue };
        for mut parts in names::group_by(origins.iter(), |(origin, _)| &origin.name) {
            parts.sort_by_key(|(origin, _)| origin.part);
            if let Some(whole) = find(prefix, &parts[0].0)
                && parts
                    .iter()
                    .enumerate()
                    .all(|(part, (origin, at))| origin.part == part && !matcher.is_linked(folder, *at))
            {
                let [sources, exports] =
                    file.first_then_other([whole].into(), parts.iter().map(|(_, at)| *at).collect());
                rules::link(&rule(&parts[0].0, [&sources, &exports], matcher), &sources, &exports, matcher);
            }
        }
        for slot in matcher.slots[file].iter_mut().filter(|slot| layout.is_spare(prefix, slot.name)) {
            slot.is_dropped_on_loading = true;
        }
        return;
    }
}

fn rule(origin: &Origin, places: [&Places; 2], matcher: &Matcher) -> Rule {
    let slots = Side::BOTH.map(|side| places[side].iter().map(|&at| &matcher.slots[side][at]).collect_vec());
    let mut steps = Vec::from_iter(origin.swaps_halves.then_some(Op::SwapHalves(0)));
    if origin.is_convolution
        && let [Some(from), Some(to)] = slots.each_ref().map(|slots| slots[0].item.tensor())
        && from.shape() != to.shape()
        && from.with_unit_axes(to.shape()).is_some()
    {
        steps.push(Op::Reshape(to.shape().iter().map(|&size| size as i64).collect()));
    }
    let [sources, exports] = slots.map(|slots| slots.iter().map(|slot| Pattern::literal(slot.name)).collect());
    Rule { sources, exports, arrangement: Arrangement { transpose: origin.transpose, steps, ..Arrangement::default() } }
}
