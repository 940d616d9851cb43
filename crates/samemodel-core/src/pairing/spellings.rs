//! Normalises parameter names that libraries have spelled in two ways.

use std::borrow::Cow;

const WEIGHT_NORM: [(&str, &str); 2] = [("_g", ".original0"), ("_v", ".original1")];

/// One spelling for both: LayerNorm's `weight` and `bias`, and weight_norm's `weight_g` and `weight_v`.
pub fn canonical(name: Cow<'_, str>) -> Cow<'_, str> {
    for (old, new) in [(".gamma", ".weight"), (".beta", ".bias")] {
        if let Some(module) = name.strip_suffix(old).filter(|module| is_normalisation(module)) {
            return format!("{module}{new}").into();
        }
    }
    for (old, new) in WEIGHT_NORM {
        if let Some((module, parameter)) = name.strip_suffix(new).and_then(|rest| rest.rsplit_once("parametrizations."))
        {
            return format!("{module}{parameter}{old}").into();
        }
    }
    name
}

/// Elsewhere `gamma` is a parameter of its own, such as ConvNeXt's layer scale.
fn is_normalisation(module: &str) -> bool {
    let is_index = |segment: &&str| segment.bytes().all(|byte| byte.is_ascii_digit());
    let last = module.rsplit('.').find(|segment| !is_index(segment)).unwrap_or_default().to_ascii_lowercase();
    last.contains("norm") || last.split(|it: char| !it.is_ascii_alphabetic()).any(|word| word == "ln")
}
