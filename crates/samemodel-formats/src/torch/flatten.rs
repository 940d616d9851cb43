//! From a pickle's graph of objects to a list of values under dotted paths.

use std::fmt::{Display, Write};

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::limits;
use samemodel_tensor::model::{Item, Model, Plain, Value};

use super::modules;
use super::rebuild::Rebuilder;
use super::storage::Storages;
use crate::pickle::{Heap, Instance, Node, Object};

pub fn flatten(file: &str, heap: &Heap, root: Object, storages: &Storages) -> Result<Model> {
    let mut walker = Walker {
        heap,
        rebuilder: Rebuilder::new(file, heap, storages),
        items: Vec::new(),
        path: String::new(),
        place: Place::default(),
        ancestors: Vec::new(),
        seen_incidentally: HashSet::default(),
        holds_modules: false,
        visits: 0,
        name_bytes: 0,
    };
    walker.visit(root)?;
    let is_allowed = |name: &str| {
        ["torch.", "collections.", "_codecs.", "builtins.", "__builtin__."].iter().any(|it| name.starts_with(it))
    };
    let fails_weights_only = walker.holds_modules || heap.protocol >= 4 || !heap.globals().all(is_allowed);
    Ok(Model { holds_modules: walker.holds_modules, fails_weights_only, ..Model::of(walker.items) })
}

/// How the value at the current path is to be listed.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    key_start: usize,
    pub incidental: bool,
    /// The names below this one are parts of one key, as in a module's state dict.
    pub continues_key: bool,
}

pub(super) struct Walker<'a> {
    pub heap: &'a Heap,
    pub place: Place,
    pub holds_modules: bool,
    pub rebuilder: Rebuilder<'a>,
    items: Vec<Item>,
    pub path: String,
    ancestors: Vec<Object>,
    seen_incidentally: HashSet<u32>,
    visits: u64,
    name_bytes: u64,
}

impl Walker<'_> {
    /// Runs `walk` one level down, under `key`.
    pub fn under(&mut self, key: impl Display, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (length, place) = (self.path.len(), self.place);
        if length > 0 {
            self.path.push('.');
        }
        if !std::mem::take(&mut self.place.continues_key) {
            self.place.key_start = self.path.len();
        }
        write!(self.path, "{key}").ok();
        walk(self)?;
        self.path.truncate(length);
        self.place = place;
        Ok(())
    }

    pub fn child(&mut self, key: impl Display, object: Object) -> Result<()> {
        self.under(key, |walker| walker.visit(object))
    }

    pub fn incidental_child(&mut self, key: impl Display, object: Object) -> Result<()> {
        self.under(key, |walker| {
            walker.place.incidental = true;
            walker.visit(object)
        })
    }

    fn emit(&mut self, value: Value) -> Result<()> {
        let size = if let Value::Plain(plain) = &value { plain.size() } else { 0 };
        self.count_text(self.path.len() + size)?;
        limits::ENTRIES.check(self.rebuilder.file, self.items.len() as u64)?;
        let Place { key_start, incidental, .. } = self.place;
        self.items.push(Item { key_start, incidental, ..Item::new(self.path.clone(), value) });
        Ok(())
    }

    pub fn count_text(&mut self, bytes: usize) -> Result<()> {
        self.name_bytes += bytes as u64;
        limits::NAME_BYTES.check(self.rebuilder.file, self.name_bytes)
    }

    pub fn count_visits(&mut self, count: usize) -> Result<()> {
        self.visits += count as u64;
        limits::pickle_visits(self.heap.opcodes).check(self.rebuilder.file, self.visits)
    }

    /// [`Heap::mapping`], with its cost counted.
    pub fn mapping(&mut self, object: Object) -> Result<Option<Vec<[Object; 2]>>> {
        let entries = self.heap.mapping(object);
        self.count_visits(entries.as_ref().map_or(0, Vec::len) / 4)?;
        Ok(entries)
    }

    pub fn visit(&mut self, object: Object) -> Result<()> {
        self.count_visits(1)?;
        if let Some(tensor) = self.rebuilder.tensor(&self.path, object)? {
            self.emit(Value::Tensor(tensor))?;
            let Some(attributes) = self.rebuilder.attributes(object) else { return Ok(()) };
            return self.descend(object, |walker| {
                walker.place.incidental = true;
                walker.visit_state(attributes)
            });
        }
        if let Some(plain) = self.plain(object)? {
            return self.emit(Value::Plain(plain));
        }
        let before = self.items.len();
        self.descend(object, |walker| walker.visit_container(object))?;
        // An empty container is a value too, or its absence on the other side would go unseen.
        if self.items.len() == before && !self.path.is_empty() && !self.place.incidental && !self.place.continues_key {
            let description = if self.ancestors.contains(&object) { "cycle" } else { "empty" };
            self.emit(Value::Plain(Plain::symbol(description)))?;
        }
        Ok(())
    }

    fn descend(&mut self, object: Object, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // One config object may hang from every layer of a module; once is enough.
        let is_repeat =
            matches!(object, Object::Node(node) if self.place.incidental && !self.seen_incidentally.insert(node));
        if is_repeat || self.ancestors.contains(&object) {
            return Ok(());
        }
        limits::NESTING.check(self.rebuilder.file, self.ancestors.len() as u64)?;
        let place = self.place;
        self.ancestors.push(object);
        walk(self)?;
        self.ancestors.pop();
        self.place = place;
        Ok(())
    }

    fn visit_container(&mut self, object: Object) -> Result<()> {
        let heap = self.heap;
        if let Some(entries) = self.mapping(object)? {
            self.visit_entries(&entries)?;
            return self.visit_attributes_of_mapping(object);
        }
        if let Some(items) = heap.sequence(object) {
            return self.visit_sequence(items);
        }
        if let Some(members) = heap.set(object) {
            // A set's stored order changes from one process to the next.
            let keyed: Vec<_> =
                members.iter().map(|&member| Ok((self.key(member, 0)?, member))).collect::<Result<_>>()?;
            return self.visit_sequence(
                &keyed.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(|(_, member)| member).collect_vec(),
            );
        }
        match (heap.node(object), heap.call(object)) {
            (_, Some((function, &[inner, ..]))) if function.starts_with("torch.jit._pickle.") => self.visit(inner),
            (Some(Node::Persistent(id)), _) => self.child("__persistent__", *id),
            (Some(Node::Instance(instance)), _) => self.visit_instance(object, instance),
            _ => Ok(()),
        }
    }

    fn visit_sequence(&mut self, items: &[Object]) -> Result<()> {
        items.iter().enumerate().try_for_each(|(index, &item)| self.child(index, item))
    }

    fn visit_entries(&mut self, entries: &[[Object; 2]]) -> Result<()> {
        let heap = self.heap;
        entries.iter().enumerate().try_for_each(|(at, &[key, value])| match heap.text(key) {
            Some(text) => self.child(text, value),
            None if self.rebuilder.tensor(&self.path, key)?.is_some() => self.under(at, |walker| {
                walker.child("__key__", key)?;
                walker.child("__value__", value)
            }),
            None => self.key(key, 0).and_then(|key| self.child(key, value)),
        })
    }

    /// An `OrderedDict` can carry attributes. `_metadata` holds only the versions of a state dict's modules.
    fn visit_attributes_of_mapping(&mut self, object: Object) -> Result<()> {
        let heap = self.heap;
        let Some(state) = heap.instance(object).and_then(|instance| instance.state) else { return Ok(()) };
        let attributes = self.mapping(state)?.unwrap_or_default();
        let named = attributes.iter().filter_map(|&[name, value]| Some((heap.text(name)?, value)));
        named.filter(|(name, _)| *name != "_metadata").try_for_each(|(name, value)| self.incidental_child(name, value))
    }

    /// An unknown class: its name, its arguments, its state and its items are all data.
    fn visit_instance(&mut self, object: Object, instance: &Instance) -> Result<()> {
        let (heap, class) = (self.heap, class_of(self.heap, object));
        let marker = self.items.len();
        if let Some(class) = class.filter(|class| modules::is_telling(class)) {
            self.under("__class__", |walker| {
                walker.place.incidental = true;
                walker.emit(Value::Plain(Plain::symbol(class)))
            })?;
        }
        if self.visit_module(class.unwrap_or_default(), instance)? {
            return Ok(());
        }
        let before = self.items.len();
        match heap.call(object) {
            Some((_, [])) | Some(("copyreg._reconstructor", [_, _, Object::None])) => {}
            Some(("copyreg._reconstructor", &[_, _, value])) => self.visit(value)?,
            _ => self.child("__args__", instance.arguments)?,
        }
        if class.is_none() {
            self.child("__callee__", instance.callee)?;
        }
        self.visit_sequence(&instance.appended)?;
        let entries = instance.entries.as_chunks().0;
        self.visit_entries(entries)?;
        // Attribute dicts, such as EasyDict, store the same entries again as their state.
        if let Some(state) = instance.state
            && self.mapping(state)?.as_deref() != Some(entries)
        {
            self.visit_state(state)?;
        }
        // The class is all that there is to an object without contents, so it must count.
        if self.items.len() == before
            && let Some(marker) = self.items.get_mut(marker)
        {
            marker.incidental = self.place.incidental;
        }
        Ok(())
    }

    fn visit_state(&mut self, state: Object) -> Result<()> {
        match self.mapping(state)? {
            Some(attributes) => self.visit_entries(&attributes),
            None => self.child("__state__", state),
        }
    }
}

/// Protocol 1 names the class among the arguments of a helper.
fn class_of(heap: &Heap, object: Object) -> Option<&str> {
    let class = match heap.call(object) {
        Some(("copyreg._reconstructor", &[class, ..])) => class,
        _ => heap.instance(object)?.callee,
    };
    match heap.node(class)? {
        // The legacy format saves a module's class with its source code.
        Node::Persistent(id) => heap.global(*heap.sequence(*id)?.get(1)?),
        _ => heap.global(class),
    }
}
