//! Telling a head and an embedding by their names, where no class says which they are.

const HEADS: [&str; 10] = [
    "lm_head",
    "lm_head.decoder",
    "predictions.decoder",
    "embed_out",
    "proj_out",
    "vocab_projector",
    "output_projection",
    "generator_lm_head",
    "output",
    "head",
];
const EMBEDDINGS: [&str; 12] = [
    "embed_tokens",
    "wte",
    "word_embeddings",
    "shared",
    "embed_in",
    "tok_embeddings",
    "embed",
    "embedding",
    "embeddings",
    "token_embedding",
    "tokens_embed",
    "token_embd",
];

pub fn is_weight_of(modules: &[&str], name: &str) -> bool {
    let is_module = |module: &str, known: &str| {
        module.strip_suffix(known).is_some_and(|parent| parent.is_empty() || parent.ends_with('.'))
    };
    // `output` and `head` are also used inside layers.
    let module = name.strip_suffix(".weight").filter(|module| !super::is_in_a_layer(module));
    module.is_some_and(|module| modules.iter().any(|known| is_module(module, known)))
}

pub fn is_head(name: &str) -> bool {
    is_weight_of(&HEADS, name)
}

pub fn is_embedding(name: &str) -> bool {
    is_weight_of(&EMBEDDINGS, name)
}
