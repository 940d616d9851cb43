//! Dotted names: their numbers, their wrappers, and folding many into one line.

mod roles;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;
use itertools::Itertools;
pub use roles::{is_embedding, is_head, is_weight_of};

const WRAPPERS: [&str; 4] = ["module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// Two names are as quick to read as their folded form, and can be searched for.
pub const FOLD_FROM: usize = 3;
const LISTED: usize = 6;

/// The wrappers that training tools put into `name`.
pub fn wrappers(name: &str) -> impl Iterator<Item = &str> {
    let path = if name.contains("mod") { name.rsplit_once('.').map_or("", |(path, _)| path) } else { "" };
    path.split('.').filter(|segment| WRAPPERS.contains(segment))
}

/// A model may have a submodule of its own that is called `module`, but not at the top.
pub fn sure_wrapper(name: &str) -> Option<&str> {
    wrappers(name).find(|wrapper| *wrapper != "module" || name.starts_with("module."))
}

pub fn unwrapped(name: &str) -> Cow<'_, str> {
    match name.rsplit_once('.') {
        Some((path, last)) if wrappers(name).next().is_some() => {
            path.split('.').filter(|segment| !WRAPPERS.contains(segment)).chain([last]).join(".").into()
        }
        _ => name.into(),
    }
}

/// The segments that are numbers.
pub fn layer_numbers(name: &str) -> impl Iterator<Item = &str> {
    name.split('.').filter(|segment| segment.parse::<u64>().is_ok())
}

/// Layers are numbered, and the ends of a model are not.
pub fn is_in_a_layer(name: &str) -> bool {
    layer_numbers(name).next().is_some()
}

pub fn last_segment(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// What follows `path` and a dot in `name`; all of it if `path` is empty.
pub fn below<'a>(name: &'a str, path: &str) -> Option<&'a str> {
    if path.is_empty() { Some(name) } else { name.strip_prefix(path)?.strip_prefix('.') }
}

/// Whether `ending` is the whole of `name`, or its last segments.
pub fn ends_with(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Sorts `experts.2` before `experts.10`.
pub fn natural_order(name: &str) -> String {
    with_numbers(name, |digits| format!("{digits:0>20}").into())
}

/// Where the runs of digits are.
pub fn number_spans(name: &str) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next + name.as_bytes()[next..].iter().position(u8::is_ascii_digit)?;
        next = start + name.as_bytes()[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        Some(start..next)
    })
}

/// `name` with each run of digits replaced.
fn with_numbers(name: &str, mut replace: impl FnMut(&str) -> Cow<'static, str>) -> String {
    let (mut result, mut copied) = (String::with_capacity(name.len()), 0);
    for span in number_spans(name) {
        result.push_str(&name[copied..span.start]);
        result.push_str(&replace(&name[span.clone()]));
        copied = span.end;
    }
    result + &name[copied..]
}

/// Equal for names that differ only in their numbers.
pub fn template(name: &str) -> String {
    with_numbers(name, |_| "0".into())
}

/// Groups of the items that share a key, in order of first appearance.
pub fn group_by<T, K: std::hash::Hash + Eq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut groups, mut places): (Vec<Vec<T>>, HashMap<K, usize>) = Default::default();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Vec::new());
        }
        groups[place].push(item);
    }
    groups
}

/// Names of one template as one, such as `layers.{0..31}.q.weight`.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let (mut first, mut positions) = (None, Vec::<BTreeSet<(usize, &str)>>::new());
    for name in names {
        first.get_or_insert(name);
        for (position, span) in number_spans(name).enumerate() {
            positions.resize_with(positions.len().max(position + 1), BTreeSet::new);
            positions[position].insert((span.len(), &name[span]));
        }
    }
    let mut positions = positions.into_iter();
    with_numbers(first.unwrap_or_default(), |_| {
        ranges(positions.next().unwrap_or_default().iter().map(|(_, digits)| *digits)).into()
    })
}

fn ranges<'a>(numbers: impl ExactSizeIterator<Item = &'a str>) -> String {
    let is_single = numbers.len() == 1;
    let follows = |before: &str, after: &str| {
        before.parse::<u64>().ok().and_then(|it| it.checked_add(1)).is_some_and(|next| after.parse() == Ok(next))
    };
    let runs = numbers
        .map(|digits| (digits, digits))
        .coalesce(|run, next| if follows(run.1, next.0) { Ok((run.0, next.1)) } else { Err((run, next)) });
    let mut runs: Vec<_> =
        runs.map(|(first, last)| if first == last { first.to_owned() } else { format!("{first}..{last}") }).collect();
    if runs.len() > 2 * LISTED {
        runs.splice(LISTED..runs.len() - 1, ["…".to_owned()]);
    }
    if is_single { runs.concat() } else { format!("{{{}}}", runs.join(",")) }
}

/// The first few of a list, and how many more there are.
pub fn first_few(items: &[impl AsRef<str>]) -> String {
    let shown = items.iter().take(LISTED).map(AsRef::as_ref).join(", ");
    if items.len() > LISTED { format!("{shown} and {} more", items.len() - LISTED) } else { shown }
}

/// Any number of names in one short line.
pub fn summary(names: &[&str]) -> String {
    let lines =
        group_by(names.iter().copied(), |name| template(name)).into_iter().flat_map(|group| match group.len() {
            ..FOLD_FROM => group.into_iter().map(str::to_owned).collect(),
            _ => vec![fold(group)],
        });
    first_few(&lines.collect_vec())
}

/// Such as "1 tensor" or "2 tensors".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Three significant digits, with an exponent only where that is shorter.
pub fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) { format!("{rounded}") } else { format!("{rounded:e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_fold_into_ranges() {
        let names: Vec<_> = [0, 1, 2, 9, 10, 31].iter().map(|layer| format!("layers.{layer}.fc1.weight")).collect();
        assert_eq!(fold(names.iter().map(String::as_str)), "layers.{0..2,9..10,31}.fc1.weight");
    }

    #[test]
    fn a_last_segment_is_never_a_wrapper() {
        assert_eq!(unwrapped("module._orig_mod.a.module.b"), "a.b");
        assert_eq!(unwrapped("a.module"), "a.module");
    }
}
