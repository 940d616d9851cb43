//! Gives Megatron's weights the names and layouts of transformers' Llama, Mistral and Qwen.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::{limits, names};
use samemodel_formats::megatron::{self, ARGS, EMBEDDING, HEAD};
use samemodel_tensor::model::{Item, Model, Tensor, Value};
use serde_json::{Value as Json, json};

use crate::mapping::Arrangement;
use crate::report::{Finding, Verdict};
use crate::settings::{self, Config};

const MODEL_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
const QKV: &str = "self_attention.linear_qkv.";
/// The start of a name in a layer, and what transformers has there.
const LAYER: [(&str, &[&str]); 10] = [
    ("input_layernorm.", &["input_layernorm."]),
    ("self_attention.linear_qkv.layer_norm_", &["input_layernorm."]),
    (QKV, &["self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."]),
    ("self_attention.q_layernorm.", &["self_attn.q_norm."]),
    ("self_attention.k_layernorm.", &["self_attn.k_norm."]),
    ("self_attention.linear_proj.", &["self_attn.o_proj."]),
    ("pre_mlp_layernorm.", &["post_attention_layernorm."]),
    ("mlp.linear_fc1.layer_norm_", &["post_attention_layernorm."]),
    ("mlp.linear_fc1.", &["mlp.gate_proj.", "mlp.up_proj."]),
    ("mlp.linear_fc2.", &["mlp.down_proj."]),
];
const ENDS: [(&str, &str); 3] = [
    (EMBEDDING, "model.embed_tokens.weight"),
    ("decoder.final_layernorm.weight", "model.norm.weight"),
    (HEAD, "lm_head.weight"),
];
/// Megatron pads a vocabulary to a multiple of 128 rows for each tensor-parallel rank.
const MOST_PADDING: u64 = 128 * 16;

/// A model under Megatron's names, with the arguments of its trainer.
pub struct Megatron<'c> {
    args: Json,
    config: Option<&'c Config>,
    heads: u64,
    groups: u64,
}

impl<'c> Megatron<'c> {
    /// `None` unless `model` is Megatron's and `config`, if there is one, is of a type whose layout is known.
    pub fn of(model: &Model, config: Option<&'c Config>) -> Option<Self> {
        model.tensors().find(|(name, _)| name.contains(QKV) && name.contains("decoder.layers."))?;
        config.is_none_or(|it| it.model_type().is_some_and(|it| MODEL_TYPES.contains(&it))).then_some(())?;
        let args = model.framework_settings.get(ARGS).cloned().unwrap_or_else(|| megatron::settings(model));
        let args: Json = args.into_iter().map(|(key, text)| (key, text.parse::<Json>().unwrap_or_default())).collect();
        let (heads, groups) = match args["num_attention_heads"].as_u64() {
            Some(heads) if args["group_query_attention"] == false => (heads, heads),
            Some(heads) => (heads, args["num_query_groups"].as_u64().unwrap_or(heads)),
            None => {
                let count = |key| config?.value(key)?.as_u64();
                (count("num_attention_heads")?, count("num_key_value_heads")?)
            }
        };
        (groups > 0 && (1..=1 << 16).contains(&heads) && heads % groups == 0).then_some(Self {
            args,
            config,
            heads,
            groups,
        })
    }

    /// `rows` is the size of the vocabulary on the other side.
    pub fn translate(&self, model: &mut Model, rows: Option<u64>) -> Result<Vec<Finding>> {
        let flags = ["rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma"];
        if let Some(flag) = flags.iter().find(|flag| self.args[flag] == true) {
            let message = format!("Megatron's layout under {flag} is not known. Give the steps with --rules.");
            return Err(Fault::error(Code::Unsupported, message));
        }
        let (mut items, mut findings) = (Vec::new(), Vec::new());
        for item in std::mem::take(&mut model.items).into_iter().filter(|item| megatron::is_weight(&item.name)) {
            let key = names::unwrapped(item.key()).into_owned();
            let made = match (item.tensor(), ENDS.iter().find(|(old, _)| *old == key)) {
                (Some(tensor), Some((_, new))) => {
                    vec![((*new).to_owned(), self.unpadded(&key, tensor, rows, &mut findings))]
                }
                (Some(tensor), None) => self.layers(&key, tensor).unwrap_or_default(),
                (None, _) => Vec::new(),
            };
            if made.is_empty() {
                items.push(item);
                continue;
            }
            let container = &item.name[..item.key_start];
            let renamed =
                |(name, it)| Item { name: format!("{container}{name}"), value: Value::Tensor(it), ..item.clone() };
            items.extend(made.into_iter().map(renamed));
            limits::ENTRIES.check("The Megatron checkpoint", items.len() as u64)?;
        }
        model.items = items;
        for name in model.declared_ties.iter_mut().flat_map(|tie| [&mut tie.dropped, &mut tie.kept]) {
            *name = ENDS.iter().find(|(old, _)| old == name).map_or(&**name, |(_, new)| new).to_owned();
        }
        let message = format!(
            "Megatron's tensors are listed as transformers names them: linear_qkv is cut into {}, and linear_fc1 in half.",
            names::counted(self.groups, "group")
        );
        findings.push(Finding { verdict: Some(Verdict::Equivalent), ..Finding::note(Code::Layout, message) });
        Ok(findings)
    }

    fn unpadded(&self, name: &str, tensor: &Tensor, rows: Option<u64>, findings: &mut Vec<Finding>) -> Tensor {
        let (&[padded, _], Some(rows)) = (tensor.shape(), rows) else { return tensor.clone() };
        let needed = self.args["vocab_size"].as_u64().unwrap_or(0).max(padded.saturating_sub(MOST_PADDING));
        if !(needed..padded).contains(&rows) {
            return tensor.clone();
        }
        let message = format!("The last {} of {name} count as padding.", names::counted(padded - rows, "row"));
        findings.push(Finding::note(Code::Trimmed, message));
        tensor.slice(0, 0, rows)
    }

    /// A distributed checkpoint stacks all layers in one tensor, whose name has no number.
    fn layers(&self, name: &str, tensor: &Tensor) -> Option<Vec<(String, Tensor)>> {
        if let Some(("decoder.", number, end)) = megatron::layer_of(name) {
            return self.layer(number, end, tensor);
        }
        let (end, (&count, shape)) = (name.strip_prefix("decoder.layers.")?, tensor.shape().split_first()?);
        let layer = |at| self.layer(at, end, &tensor.slice(0, at, 1).with_unit_axes(shape)?);
        (count <= 1 << 12).then(|| (0..count).map(layer).collect::<Option<Vec<_>>>())?.map(|layers| layers.concat())
    }

    fn layer(&self, number: u64, name: &str, tensor: &Tensor) -> Option<Vec<(String, Tensor)>> {
        let (targets, kind) = LAYER.iter().find_map(|(old, new)| Some((*new, name.strip_prefix(old)?)))?;
        let (groups, shares) = match targets.len() {
            3 => (self.groups, vec![self.heads / self.groups, 1, 1]),
            count => (1, vec![1; count]),
        };
        let unit = tensor.shape().first()? / shares.iter().sum::<u64>();
        let lengths = shares.iter().map(|share| [share * unit]).collect_vec();
        let arrangement = Arrangement { groups: Some(groups), ..Arrangement::default() };
        let parts = arrangement.apply(&[tensor], &lengths.iter().map(|it| &it[..]).collect_vec()).ok()?;
        Some(targets.iter().map(|target| format!("model.layers.{number}.{target}{kind}")).zip(parts).collect())
    }

    /// Where the config makes transformers compute something else than the trainer did.
    pub fn compare_settings(&self, ignored: &[String]) -> Vec<Finding> {
        let (args, Some(config)) = (&self.args, self.config) else { return Vec::new() };
        let when = |flag: &str, on, off| args[flag].as_bool().map_or(Json::Null, |it| json!(if it { on } else { off }));
        let epsilon = [&args["norm_epsilon"], &args["layernorm_epsilon"]].into_iter().find(|it| !it.is_null());
        let factor = if args["use_rope_scaling"] == true { &args["rope_scaling_factor"] } else { &Json::Null };
        let due = [
            ("num_attention_heads", json!(self.heads)),
            ("num_key_value_heads", json!(self.groups)),
            ("rms_norm_eps", epsilon.cloned().unwrap_or_default()),
            ("hidden_act", when("swiglu", "silu", "another activation")),
            ("rope_parameters.rope_theta", args["rotary_base"].clone()),
            ("rope_parameters.rope_type", when("use_rope_scaling", "llama3", "default")),
            ("rope_parameters.factor", factor.clone()),
        ];
        let stated = due.into_iter().filter_map(|(key, due)| Some((key, due, config.value(key)?)));
        let fixed = [
            ("normalization", json!("RMSNorm")),
            ("position_embedding_type", json!("rope")),
            ("rotary_percent", json!(1.0)),
            ("apply_residual_connection_post_layernorm", json!(false)),
        ];
        let all = stated.chain(fixed.into_iter().map(|(key, fixed)| (key, args[key].clone(), fixed)));
        let differs = |(key, due, found): &(&str, Json, Json)| {
            !due.is_null() && !settings::same_value(due, found) && !ignored.iter().any(|it| names::ends_with(key, it))
        };
        let finding = |(key, due, found)| {
            Finding::different(
                Code::Setting,
                format!("{key} is {due} by Megatron's args, and {found} in transformers."),
            )
        };
        all.filter(differs).map(finding).collect()
    }
}
