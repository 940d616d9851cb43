//! Gathers the many spellings of rotary position embeddings into `rope_parameters`.

use serde_json::{Value, json};

use super::value::{self, Fields};

const KEY: &str = "rope_parameters";
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

pub fn gather(config: &mut Fields) {
    value::rename(config, "rotary_emb_base", "rope_theta");
    value::rename(config, "global_rope_theta", "rope_theta");
    value::rename(config, "local_rope_theta", "rope_local_base_freq");
    value::rename(config, "rotary_pct", "partial_rotary_factor");
    let is_usable = |key| config.get(key).is_none_or(|value| value.is_null() || value.is_object());
    if !is_usable(KEY) || !is_usable("rope_scaling") {
        return;
    }
    let mut take = |key| config.shift_remove(key).filter(|value| !value::is_blank(value));
    let (scaling, stated) = (take("rope_scaling"), take(KEY));
    let (theta, local_theta, partial) =
        (take("rope_theta"), take("rope_local_base_freq"), take("partial_rotary_factor"));

    let is_layered = |rope: &Value| rope.get(FULL).is_some() || rope.get(SLIDING).is_some();
    let model_type = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let scales_full_layers_only = local_theta.is_some() || matches!(model_type, "gemma3_text" | "gemma3n_text");
    let mut rope = match (stated, scaling) {
        (Some(mut stated), Some(scaling)) if is_layered(&stated) && !is_layered(&scaling) => {
            stated[FULL] = scaling;
            stated
        }
        // As in transformers, the older key wins.
        (stated, scaling) => scaling.or(stated).unwrap_or_else(|| json!({})),
    };
    if scales_full_layers_only && !is_layered(&rope) {
        rope = json!({FULL: rope, SLIDING: {}});
    }
    if is_layered(&rope) {
        for (layer, parameters) in rope.as_object_mut().into_iter().flatten() {
            complete(
                parameters,
                if layer == SLIDING && scales_full_layers_only { &local_theta } else { &theta },
                &partial,
            );
        }
    } else {
        complete(&mut rope, &theta, &partial);
    }
    if !value::is_blank(&rope) {
        config.insert(KEY.to_owned(), rope);
    }
}

fn complete(parameters: &mut Value, theta: &Option<Value>, partial: &Option<Value>) {
    let Some(parameters) = parameters.as_object_mut() else { return };
    value::rename(parameters, "type", "rope_type");
    for (key, loose) in [("rope_theta", theta), ("partial_rotary_factor", partial)] {
        if let Some(loose) = loose {
            parameters.entry(key).or_insert_with(|| loose.clone());
        }
    }
    let current = match parameters.get("rope_type").and_then(Value::as_str) {
        Some("su") => "longrope",
        Some("mrope") => "default",
        _ => return,
    };
    parameters.insert("rope_type".into(), current.into());
}
