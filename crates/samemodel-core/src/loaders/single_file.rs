//! The single files of Stable Diffusion, SDXL and Flux, as `from_single_file` of diffusers reads them.

use std::sync::LazyLock;

use samemodel_base::{glob, names};
use serde::Deserialize;

use super::Class;
use super::formula::Formula;
use crate::mapping::Pattern;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/single_files.toml")).expect("the cases of single-files read this table")
});

#[derive(Deserialize)]
struct Table {
    layout: Vec<Layout>,
}

/// How one kind of single file holds one class.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    class: String,
    /// One of these stands before each name.
    pub prefixes: Vec<String>,
    /// They apply in turn to a name in memory.
    #[serde(default)]
    renames: Vec<Rename>,
    /// The class whose renames it shares.
    like: Option<String>,
    /// What the loader leaves unread, below the prefix.
    #[serde(default)]
    spare: Vec<String>,
    #[serde(default)]
    spare_at_the_top: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rename {
    from: String,
    /// Several tensors are joined in this order. Each part stands for `#` in `from`.
    #[serde(default)]
    parts: Vec<String>,
    to: String,
    /// Each stands for one `#` in `to`. Their indexes are the numbers in the name in memory.
    #[serde(default)]
    numbers: Vec<Formula>,
    #[serde(default)]
    transpose: bool,
    #[serde(default)]
    swaps_halves: bool,
    #[serde(default)]
    is_convolution: bool,
}

/// Where a single file holds a tensor, and in which form. Each change of form is its own inverse.
#[derive(Clone, Default)]
pub struct Origin {
    pub name: String,
    /// Its place among the tensors that are joined along the first axis.
    pub part: usize,
    pub transpose: bool,
    pub swaps_halves: bool,
    /// A matrix may be held as a 1 x 1 convolution.
    pub is_convolution: bool,
}

impl Layout {
    pub fn all_of(class: &Class) -> impl Iterator<Item = &'static Self> {
        TABLE.layout.iter().filter(|layout| layout.class == class.name)
    }

    /// A function from a name in memory to its origin, without the prefix.
    pub fn origins(&self, class: &Class) -> impl Fn(&str) -> Option<Origin> {
        let shared = TABLE.layout.iter().find(|other| Some(&other.class) == self.like.as_ref());
        let renames: Vec<_> = shared.unwrap_or(self).renames.iter().map(|it| (it, it.patterns())).collect();
        move |name| {
            let mut context = class.context("");
            context.indexes = names::layer_numbers(name).filter_map(|number| number.parse().ok()).collect();
            let mut origin = Origin { name: name.to_owned(), ..Origin::default() };
            for (rename, patterns) in &renames {
                let mut matches =
                    patterns.iter().enumerate().filter_map(|(part, it)| Some((part, it.bind(&origin.name)?)));
                let Some((part, bindings)) = matches.next() else { continue };
                let numbered =
                    |to: String, number: &Formula| Some(to.replacen('#', &number.size(&context)?.to_string(), 1));
                let to = Pattern::parse(&rename.numbers.iter().try_fold(rename.to.clone(), numbered)?).ok()?;
                let name = to.fill(&bindings);
                drop(bindings);
                origin = Origin {
                    name,
                    part: origin.part.max(part),
                    transpose: origin.transpose || rename.transpose,
                    swaps_halves: origin.swaps_halves || rename.swaps_halves,
                    is_convolution: origin.is_convolution || rename.is_convolution,
                };
            }
            Some(origin)
        }
    }

    pub fn is_spare(&self, prefix: &str, name: &str) -> bool {
        let is_among = |patterns: &[String], name: &str| patterns.iter().any(|pattern| glob::matches(pattern, name));
        is_among(&self.spare_at_the_top, name) || name.strip_prefix(prefix).is_some_and(|it| is_among(&self.spare, it))
    }
}

impl Rename {
    fn patterns(&self) -> Vec<Pattern> {
        match &self.parts[..] {
            [] => Vec::from_iter(Pattern::parse(&self.from)),
            parts => parts.iter().flat_map(|part| Pattern::parse(&self.from.replace('#', part))).collect(),
        }
    }
}
