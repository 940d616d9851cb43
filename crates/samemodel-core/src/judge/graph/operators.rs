//! Validates nodes against the operator table that tools/make_onnx_operators.py generates.

use std::sync::LazyLock;

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_tensor::model::graph::{Attribute, Node};

const TABLE: &str = include_str!("operators.tsv");
/// Early experimental operators that the ONNX checker still accepts.
const EXPERIMENTAL: &str = "ATen Affine ConstantFill Crop DynamicSlice GRUUnit GivenTensorFill ImageScaler \
    ParametricSoftplus Scale ScaledTanh";
const CHECKED_DOMAINS: [&str; 2] = ["", "ai.onnx.ml"];

/// One version of an operator: its first opset, and the rest of its row.
type Version = (i64, Vec<&'static str>);

static OPERATORS: LazyLock<HashMap<(&str, &str), Vec<Version>>> = LazyLock::new(|| {
    let row = |line: &'static str| {
        let mut fields = line.split('\t');
        Some((fields.next_tuple()?, (fields.next()?.parse().ok()?, fields.collect())))
    };
    TABLE.lines().filter_map(row).into_group_map().into_iter().collect()
});

pub fn newest_ir_version() -> i64 {
    TABLE.split('\t').next().and_then(|version| version.parse().ok()).unwrap_or_default()
}

/// `None` for a domain whose operators are not checked.
pub fn newest_opset(domain: &str) -> Option<i64> {
    let versions = OPERATORS.iter().filter(|((found, _), _)| *found == domain).flat_map(|(_, versions)| versions);
    versions.map(|(since, _)| *since).max().filter(|_| CHECKED_DOMAINS.contains(&domain))
}

/// Why `node` is invalid in this opset of its domain, phrased to follow the node's name.
pub fn fault(node: &Node, opset: i64) -> Option<String> {
    let versions = OPERATORS.get(&(&*node.domain, &*node.op)).map_or(&[][..], Vec::as_slice);
    let Some((since, row)) = versions.iter().rfind(|(since, _)| *since <= opset) else {
        return match versions.first() {
            Some((since, _)) => Some(format!("needs opset {since}, but the model imports {opset}")),
            None if EXPERIMENTAL.split_whitespace().any(|op| node.is(op)) => None,
            None => CHECKED_DOMAINS.contains(&&*node.domain).then(|| "is not a known operator".to_owned()),
        };
    };
    let Some((counts, (places, attributes))) =
        row.split_at_checked(4).and_then(|(counts, rest)| Some((counts, rest.split_at_checked(2)?)))
    else {
        return Some(format!("was withdrawn in opset {since}"));
    };
    let bounds = counts.iter().filter_map(|count| count.parse::<usize>().ok()).tuples();
    for ((least, most), (what, names)) in bounds.zip([("input", &node.inputs), ("output", &node.outputs)]) {
        if !(least..=most).contains(&names.len()) {
            let (limit, count) = if names.len() < least { ("least", least) } else { ("most", most) };
            return Some(format!(
                "has {}, but takes at {limit} {count}",
                samemodel_base::names::counted(names.len(), what)
            ));
        }
    }
    for (places, (what, names)) in places.iter().zip([("input", &node.inputs), ("output", &node.outputs)]) {
        if let Some(at) = places.chars().zip(names).position(|(place, name)| place == '!' && name.is_empty()) {
            return Some(format!("leaves its required {what} {at} empty"));
        }
    }
    let declared = attributes.iter().filter_map(|attribute| attribute.split_once(':'));
    let mut required = declared.clone().filter_map(|(name, _)| name.strip_prefix('!'));
    if let Some(name) = required.find(|name| node.attribute(name).is_none()) {
        return Some(format!("lacks the attribute {name}"));
    }
    node.attributes.iter().find_map(|(name, value)| {
        match declared.clone().find(|(known, _)| known.trim_start_matches('!') == name) {
            Some((_, kind)) if is_of_kind(value, kind) || node.constant().is_some() => None,
            Some((_, kind)) => Some(format!("has an attribute {name} that is not of type {kind}")),
            None if name.starts_with("__") || node.is("LayerNormalization") => None,
            None => Some(format!("has the unknown attribute {name}")),
        }
    })
}

fn is_of_kind(attribute: &Attribute, kind: &str) -> bool {
    match attribute {
        Attribute::Float(_) => kind == "float",
        Attribute::Int(_) => kind == "int",
        Attribute::Text(_) => kind == "string",
        Attribute::Tensor(_) => kind.ends_with("tensor"),
        Attribute::Graph(_) => kind == "graph",
        Attribute::Floats(_) => kind == "floats",
        Attribute::Ints(_) => kind == "ints",
        Attribute::Texts(_) => kind == "strings",
        Attribute::Tensors(_) => kind.ends_with("tensors"),
        Attribute::Graphs(_) => kind == "graphs",
        Attribute::Types(_) => kind.starts_with("type_proto"),
        Attribute::Reference(_) => true,
        Attribute::Malformed => false,
    }
}
