//! Chooses the model in a folder of GGUF files, which may hold many quantisations, a projector or an importance matrix.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;

use super::Layout;
use crate::package::WeightSet;

const COMPANIONS: [&str; 2] = ["mmproj", "imatrix"];

impl Layout {
    /// Where there are no other weights, chooses the only model or the one of `variant`. The rest are listed.
    pub(super) fn choose_gguf(&mut self, variant: Option<&str>) -> Result<()> {
        let mut found: Vec<(usize, WeightSet)> = Vec::new();
        for (at, component) in self.components.iter().enumerate() {
            let sets = component.ggufs.iter().map(|file| WeightSet::gguf(file));
            // The first split represents the model; the others are found from it.
            found.extend(sets.dedup_by(WeightSet::is_same_split_model).map(|set| (at, set)));
        }
        let path = |(at, set): &(usize, WeightSet)| format!("{}{}", self.components[*at].path, set.files[0]);
        let mut chosen = None;
        if !self.has_weights() {
            let mut candidates = found.iter().collect_vec();
            narrow(&mut candidates, |it| !COMPANIONS.iter().any(|word| names_a(&it.1.stem, word)));
            let is_variant = |it: &(usize, WeightSet)| variant.is_some_and(|variant| names_a(&path(it), variant));
            narrow(&mut candidates, is_variant);
            if candidates.len() > 1 {
                let (folder, paths) = (self.root.name(), candidates.into_iter().map(path).collect_vec());
                let message = format!(
                    "{folder} holds several GGUF models: {}. Give the path of one, or the type in its name as \
                     --variant.",
                    names::first_few(&paths)
                );
                return Err(Fault::error(Code::SeveralModels, message));
            }
            chosen = candidates.pop().map(|only| (only, variant.filter(|_| is_variant(only))));
        }
        self.elsewhere.extend(found.iter().filter(|&it| chosen.is_none_or(|(chosen, _)| it != chosen)).map(path));
        if let Some(((at, set), variant)) = chosen {
            let mut set = set.clone();
            set.variant = variant.map(str::to_owned);
            self.components[*at].chosen = vec![set];
        }
        Ok(())
    }
}

/// Keeps the wanted ones, if there are any.
fn narrow<T>(candidates: &mut Vec<&T>, is_wanted: impl Fn(&T) -> bool) {
    if candidates.iter().any(|it| is_wanted(it)) {
        candidates.retain(|it| is_wanted(it));
    }
}

/// Whether `word` occurs in `path` as a whole word, ignoring case: `F16` is not in `BF16`, nor `Q6_K` in `Q6_K_L`.
fn names_a(path: &str, word: &str) -> bool {
    let (path, word) = (path.to_ascii_lowercase(), word.to_ascii_lowercase());
    path.match_indices(&word).any(|(at, _)| {
        !path[..at].ends_with(char::is_alphanumeric)
            && !path[at + word.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}
