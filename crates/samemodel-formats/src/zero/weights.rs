//! Cuts the parameters out of the ranks' flat partitions.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Prefetch};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::{limits, names};
use samemodel_tensor::model::{Compute, Dims, Dtype, Item, Model, Plain, Region, Tensor, Value};

use super::Partitions;
use crate::in_order;
use crate::shards::{self, contradiction, count_of};

/// The names and shapes in the dict at `path`, whose sizes were flattened like any other list.
fn shapes_at<'m>(module: &'m Model, path: &str, folder: &str) -> Result<Vec<(&'m str, Dims)>> {
    let sizes = module.items.iter().filter(|item| names::below(&item.name, path).is_some());
    let named = sizes.map(|item| match count_of(item) {
        Some(length) => (names::below(item.container(), path).unwrap_or_default(), Some(length)),
        None => (item.key(), None),
    });
    let shape = |sizes: Vec<(&'m str, Option<u64>)>| {
        let shape: Dims = sizes.iter().filter_map(|(_, length)| *length).collect();
        Tensor::check_shape(folder, sizes[0].0, Dtype::C128, &shape).map(|()| (sizes[0].0, shape))
    };
    names::group_by(named, |(name, _)| *name).into_iter().map(shape).collect()
}

pub fn shapes_by_group<'m>(module: &'m Model, folder: &str) -> Result<Vec<Vec<(&'m str, Dims)>>> {
    let groups = module.items.iter().filter_map(|it| names::below(&it.name, "param_shapes")?.split('.').next()).dedup();
    let groups = groups.collect_vec();
    if groups.is_empty() || groups.len() > 1000 || !groups.iter().zip(0..).all(|(group, at)| group.parse() == Ok(at)) {
        return Err(Fault::unsupported(
            folder,
            "its model file has no list of param_shapes. Give consolidated weights.",
        ));
    }
    groups.iter().map(|group| shapes_at(module, &format!("param_shapes.{group}"), folder)).collect()
}

pub struct Weights<'a> {
    pub folder: &'a str,
    pub items: Vec<Item>,
    pub records: Vec<Bytes>,
}

impl Weights<'_> {
    fn misfit(&self) -> Fault {
        contradiction(self.folder, "the ranks' partitions do not add up to the shapes of its parameters")
    }

    fn joined<'t>(&self, parts: impl Iterator<Item = &'t Tensor>) -> Result<Tensor> {
        Tensor::concatenated(&parts.cloned().collect_vec(), 0).ok_or_else(|| self.misfit())
    }

    /// Takes the parameter from `start` on in `flat`.
    fn add(&mut self, name: &str, shape: &[u64], flat: &Tensor, start: u64) -> Result<()> {
        let elements = shape.iter().product();
        let fits = flat.shape().len() == 1 && start.checked_add(elements).is_some_and(|end| end <= flat.elements());
        let tensor = fits.then(|| flat.slice(0, start, elements).reshaped(shape)).flatten();
        self.push(name, tensor.ok_or_else(|| self.misfit())?);
        Ok(())
    }

    fn push(&mut self, name: &str, tensor: Tensor) {
        let is_derived = tensor.is_readable() && tensor.storage().is_none();
        let tensor =
            if is_derived { Tensor::computed(tensor.dtype, tensor.shape().into(), Parameter(tensor)) } else { tensor };
        self.items.push(Item::new(name.to_owned(), Value::Tensor(tensor)));
    }

    /// Stages 1 and 2: the ranks' partitions of a group join into its parameters, one after another.
    pub fn add_partitions(
        &mut self,
        groups: Vec<Vec<(&str, Dims)>>,
        ranks: &[Partitions],
        first: &Model,
    ) -> Result<()> {
        if ranks.iter().any(|rank| rank.groups.len() != groups.len()) {
            return Err(self.misfit());
        }
        let paddings = first.items.iter().filter_map(|item| {
            Some((names::below(&item.name, "optimizer_state_dict.param_alignment_paddings")?, count_of(item)?))
        });
        let paddings: HashMap<_, _> = paddings.collect();
        for (group, shapes) in groups.into_iter().enumerate() {
            let (flat, mut start) = (self.joined(ranks.iter().map(|rank| &rank.groups[group]))?, 0);
            for (at, (name, shape)) in shapes.into_iter().enumerate() {
                self.add(name, &shape, &flat, start)?;
                let padding = paddings.get(&*format!("{group}.{at}")).copied().unwrap_or(0);
                start = (start + shape.iter().product::<u64>()).saturating_add(padding);
            }
            let alignment = 2 * ranks.len() as u64;
            if start.div_ceil(alignment) != flat.elements().div_ceil(alignment) {
                return Err(self.misfit());
            }
        }
        Ok(())
    }

    /// Stage 3: each rank holds an equal slice of every parameter, one after another.
    pub fn add_slices<'m>(
        &mut self,
        shapes: impl Iterator<Item = (&'m str, Dims)>,
        ranks: &[Partitions],
    ) -> Result<()> {
        let ranks: Arc<[Tensor]> = ranks.iter().map(|rank| self.joined(rank.groups.iter())).collect::<Result<_>>()?;
        let (dtype, length, mut start) = (ranks[0].dtype, ranks[0].elements(), 0u64);
        for (name, shape) in shapes {
            let elements = shape.iter().product::<u64>();
            let share = elements.div_ceil(ranks.len() as u64);
            let flat = Tensor::computed(dtype, [elements][..].into(), Slices { ranks: ranks.clone(), start, share });
            self.add(name, &shape, &flat, 0)?;
            start = start.saturating_add(share);
        }
        let is_whole = start == length && ranks.iter().all(|rank| (rank.dtype, rank.elements()) == (dtype, length));
        if is_whole { Ok(()) } else { Err(self.misfit()) }
    }

    /// The optimizer has no copy of these. In stage 3, each rank's model file has a slice.
    pub fn add_frozen(&mut self, module: &Model, files: &[Bytes], stage: u64) -> Result<()> {
        let shapes = shapes_at(module, "frozen_param_shapes", self.folder)?;
        if shapes.is_empty() {
            return Ok(());
        }
        limits::ENTRIES.check(self.folder, (shapes.len() * files.len()) as u64)?;
        let fragments = |file: &Bytes| {
            let model = crate::read(file)?.model;
            let own =
                model.tensors().filter_map(|(name, it)| Some((names::below(name, "frozen_param_fragments")?, it)));
            let own: HashMap<_, _> = own.collect();
            let fragment = |(name, _): &(&str, Dims)| own.get(name).map(|&it| it.clone()).ok_or_else(|| self.misfit());
            shapes.iter().map(fragment).collect::<Result<Vec<_>>>()
        };
        let ranks = in_order(files, fragments)?;
        self.records.extend(ranks.iter().flatten().filter_map(shards::record));
        for (at, (name, shape)) in shapes.iter().enumerate() {
            match stage {
                3 => self.add(name, shape, &self.joined(ranks.iter().map(|rank| &rank[at]))?, 0)?,
                _ => self.push(name, ranks[0][at].clone()),
            }
        }
        Ok(())
    }

    /// Buffers, the other names of shared parameters, and whatever else only the module's state dict has.
    pub fn add_the_rest(&mut self, module: &Model, stage: u64) {
        let texts = |path: &'static str| {
            module.items.iter().filter(move |item| item.container() == path).filter_map(|item| match &item.value {
                Value::Plain(Plain::Text(text)) => Some((item.key(), &**text)),
                _ => None,
            })
        };
        let buffers: HashSet<_> = texts("buffer_names").map(|(_, name)| name).collect();
        let shared: HashMap<_, _> = texts("shared_params").collect();
        let mut known: HashMap<_, _> = self.items.iter().map(|item| (item.name.clone(), item.value.clone())).collect();
        let own = module.tensors().filter_map(|(name, tensor)| Some((names::below(name, "module")?, tensor)));
        for (name, tensor) in own.sorted_by_key(|(name, _)| shared.contains_key(name)) {
            let value = match shared.get(name).and_then(|kept| known.get(*kept)) {
                _ if known.contains_key(name) => continue,
                Some(kept) => kept.clone(),
                None if buffers.contains(name) => {
                    Value::Tensor(tensor.cast(Dtype::F32).unwrap_or_else(|| tensor.clone()))
                }
                None if stage == 3 && tensor.elements() == 0 => {
                    Value::Tensor(Tensor::unread("no rank saved its values"))
                }
                None => Value::Tensor(tensor.clone()),
            };
            self.records.extend(shards::record(tensor));
            known.insert(name.to_owned(), value.clone());
            self.items.push(Item::new(name.to_owned(), value));
        }
    }
}

/// Stands for the storage that a parameter had, so that its other names are seen to be tied to it.
struct Parameter(Tensor);

impl Compute for Parameter {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.0.read(region, out)
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.0.announce(region, prefetch);
    }

    fn is_storage(&self) -> bool {
        true
    }
}

/// A flat parameter, of which each rank holds `share` elements from `start` on. It needs no memory for each rank.
struct Slices {
    ranks: Arc<[Tensor]>,
    start: u64,
    share: u64,
}

impl Slices {
    fn runs(&self, region: &Region) -> impl Iterator<Item = (&Tensor, Region)> {
        let (first, end) = (region.start[0], region.start[0] + region.extent[0]);
        (first / self.share..end.div_ceil(self.share)).map(move |rank| {
            let own = rank * self.share;
            let (from, to) = (first.max(own), end.min(own + self.share));
            let run = Region { start: [self.start + from - own][..].into(), extent: [to - from][..].into() };
            (&self.ranks[rank as usize], run)
        })
    }
}

impl Compute for Slices {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        self.runs(region).try_for_each(|(rank, run)| {
            rank.read(&run, out.split_off_mut(..run.extent[0] as usize * rank.dtype.width()).unwrap_or_default())
        })
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.runs(region).for_each(|(rank, run)| rank.announce(&run, prefetch));
    }
}
