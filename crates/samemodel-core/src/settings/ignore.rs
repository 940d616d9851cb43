//! Matches the patterns of `--ignore-setting`.

use samemodel_base::fault::Code;
use samemodel_base::glob;

use crate::report::Finding;

/// Each key that is compared under a newer name, with an older one.
const OLDER_NAMES: [(&str, &str); 12] = [
    ("dtype", "torch_dtype"),
    ("rope_theta", "rotary_emb_base"),
    ("rope_theta", "rope_local_base_freq"),
    ("rope_theta", "global_rope_theta"),
    ("rope_theta", "local_rope_theta"),
    ("partial_rotary_factor", "rotary_pct"),
    ("rope_type", "type"),
    ("id2label", "num_labels"),
    ("tie_word_embeddings", "scale_decoder_outputs"),
    ("extra_special_tokens", "additional_special_tokens"),
    ("model_max_length", "max_len"),
    ("image_processor_type", "feature_extractor_type"),
];

pub struct Ignored<'a> {
    /// Each pattern, and whether it has matched.
    patterns: Vec<(&'a str, bool)>,
}

impl<'a> Ignored<'a> {
    pub fn new(patterns: &'a [String]) -> Self {
        Self { patterns: patterns.iter().map(|pattern| (pattern.as_str(), false)).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether a pattern matches consecutive segments of the path, so that ignoring a key ignores all that is under it.
    pub fn covers(&mut self, path: &[&str]) -> bool {
        if self.is_empty() {
            return false;
        }
        let runs = |path: Vec<&str>| -> Vec<String> {
            (1..=path.len()).flat_map(|length| path.windows(length)).map(|run| run.join(".")).collect()
        };
        let names: Vec<String> = spellings(path).into_iter().flat_map(runs).collect();
        let mut covered = false;
        for (pattern, used) in &mut self.patterns {
            if names.iter().any(|name| glob::matches(pattern, name)) {
                (*used, covered) = (true, true);
            }
        }
        covered
    }

    pub fn unused(&self) -> impl Iterator<Item = Finding> {
        self.patterns.iter().filter(|(_, used)| !used).map(|(pattern, _)| {
            let message = format!("--ignore-setting {pattern} matches no setting. Check its spelling, or remove it.");
            Finding::warning(Code::UnusedPattern, message)
        })
    }
}

fn spellings<'a>(path: &[&'a str]) -> Vec<Vec<&'a str>> {
    let replaced = |path: &[&'a str], new: &str, old: Option<&'a str>| -> Vec<&'a str> {
        path.iter().filter_map(|part| if *part == new { old } else { Some(*part) }).collect()
    };
    // `rope_scaling` held only a part of what `rope_parameters` does.
    let stood_alone = matches!(path.last(), Some(&"rope_parameters" | &"rope_theta" | &"partial_rotary_factor"));
    let before = replaced(path, "rope_parameters", (!stood_alone).then_some("rope_scaling"));
    let renamed = OLDER_NAMES.iter().filter(|(new, _)| path.contains(new));
    let mut all: Vec<_> = renamed.map(|(new, old)| replaced(&before, new, Some(old))).collect();
    all.extend([before, path.to_vec()]);
    all
}
