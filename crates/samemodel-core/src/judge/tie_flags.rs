//! Detects a config whose `tie_word_embeddings` contradicts the tensors.

use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names::{self, is_embedding, is_head};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{HeadTie, Model, Tensor};

use crate::loaders::{Class, Loaded};
use crate::report::Finding;

pub fn contradictions(model: &Model, loaded: &[Loaded], meter: &Meter) -> Result<Vec<Finding>> {
    // Some classes have an untied head regardless of the flag.
    let ignores_flag = |flag: &HeadTie| {
        let mut classes =
            loaded.iter().filter(|it| it.scope == flag.scope).flat_map(|it| &it.loading).map(|it| &it.class);
        let ties_a_head =
            |class: &Class| class.parts.iter().flat_map(|it| &it.row.ties).any(|(a, b, _)| is_head(a) || is_head(b));
        classes.any(|class| !ties_a_head(class))
    };
    let mut messages = Vec::new();
    for flag in model.head_ties.iter().filter(|flag| flag.explicit && !(flag.tied && ignores_flag(flag))) {
        let tensors = model.tensors().filter(|(name, _)| name.starts_with(&flag.scope)).collect_vec();
        messages.extend(if flag.tied { distinct_head(&tensors, meter)? } else { lost_head(model, flag, &tensors) });
    }
    Ok(messages.into_iter().map(|message| Finding::broken(Code::TieFlag, message)).collect())
}

fn distinct_head(tensors: &[(&str, &Tensor)], meter: &Meter) -> Result<Option<String>> {
    for &(head, weights) in tensors.iter().filter(|(name, tensor)| is_head(name) && tensor.is_readable()) {
        let is_alike = |(name, tensor): &&(&str, &Tensor)| {
            is_embedding(name) && tensor.shape() == weights.shape() && tensor.is_readable()
        };
        let embeddings = tensors.iter().filter(is_alike).collect_vec();
        let claim = |&&(_, embedding): &&(&str, &Tensor)| {
            Claim::agrees(embedding.clone(), weights.clone(), Tolerance::UP_TO_A_CAST)
        };
        if let Some((embedding, _)) = embeddings.first()
            && !meter.prove(&embeddings.iter().map(claim).collect_vec())?.contains(&true)
        {
            return Ok(Some(format!(
                "tie_word_embeddings is true, but {head} differs from {embedding}, and a loader may keep only one. \
                 Set the flag to false."
            )));
        }
    }
    Ok(None)
}

fn lost_head(model: &Model, flag: &HeadTie, tensors: &[(&str, &Tensor)]) -> Option<String> {
    let dropped = model.declared_ties.iter().find(|tie| is_head(&tie.dropped) && tie.dropped.starts_with(&flag.scope));
    let fault = match dropped {
        Some(tie) => format!("{} was dropped as tied to {}", tie.dropped, tie.kept),
        None => {
            let &embedding = tensors.iter().find(|(name, _)| flag.expects_head && is_embedding(name))?;
            let has_head = tensors.iter().any(|&tensor| could_be_head(tensor, embedding));
            (!has_head).then(|| format!("there is no head beside {}", embedding.0))?
        }
    };
    Some(format!("tie_word_embeddings is false, but {fault}, so a loader would make one up. Set the flag to true."))
}

/// Heads have many names, but each has a vocabulary-sized axis and lies outside the model's body.
fn could_be_head((name, tensor): (&str, &Tensor), (embedding_name, embedding): (&str, &Tensor)) -> bool {
    let is_apart = name.contains("out") || name.split('.').next() != embedding_name.split('.').next();
    let fits =
        tensor.shape().len() > 1 && embedding.shape().first().is_some_and(|words| tensor.shape().contains(words));
    name.contains("head") || is_apart && fits && !names::is_in_a_layer(name)
}
