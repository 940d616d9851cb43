//! Compares what a graph shows of a config with that config: the norms' epsilon, the activation and the heads.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::glob;
use samemodel_base::names::figure;
use samemodel_tensor::model::graph::{Attribute, Graph, Node};
use samemodel_tensor::model::{Region, Tensor};
use serde_json::Value;

use crate::report::Finding;
use crate::settings::Config;
use crate::table::Table;

/// For each model type, the keys of its config that its modules never read.
static UNREAD: Table<Vec<String>> = Table::new(include_str!("unread_settings.tsv"));

const EPSILONS: &str = "layer_norm_eps layer_norm_epsilon rms_norm_eps norm_eps norm_epsilon layernorm_epsilon";
const ACTIVATIONS: &str = "dense_act_fn hidden_activation hidden_act activation_function activation";
const HEADS: &str = "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads";
const LAYERS: &str = "num_hidden_layers n_layer n_layers num_layers";
/// Classes build some norms with these, whatever their config says.
const FIXED_EPSILONS: [f64; 3] = [1e-5, 1e-6, 1e-12];
/// Conversion to f16 raises a smaller constant to about this.
const LEAST_HALF: f64 = 1.3e-7;
/// Each activation, with transformers' names for it.
const KINDS: [(&str, &str); 5] = [
    ("GELU", "gelu gelu_python"),
    ("GELU by tanh", "gelu_new gelu_fast gelu_pytorch_tanh gelu_python_tanh gelu_accurate"),
    ("quick GELU", "quick_gelu"),
    ("ReLU", "relu relu2"),
    ("SiLU", "silu swish"),
];

/// The producer of each value of one graph, and the constants that it can read.
struct Flow<'g> {
    makers: HashMap<&'g str, &'g Node>,
    constants: HashMap<&'g str, &'g Tensor>,
}

#[derive(Default)]
struct Shown {
    /// Each with whether it is stored in half precision.
    epsilons: Vec<(f64, bool)>,
    activations: Vec<&'static str>,
    /// The number of heads and their width, where the graph fixes them.
    heads: Vec<[Option<u64>; 2]>,
    has_softmax: bool,
}

pub fn against_config(graph: &Graph, config: &Config, ignored: &[String]) -> Result<Vec<Finding>> {
    let mut shown = Shown::default();
    for file in if graph.parts.is_empty() { std::slice::from_ref(graph) } else { &graph.parts } {
        let graphs = file.with_inner();
        let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
        let flow = Flow {
            makers: nodes().flat_map(|node| node.outputs.iter().map(move |it| (&**it, node))).collect(),
            constants: graphs
                .iter()
                .flat_map(|it| it.constants())
                .filter_map(|(name, it)| Some((name, it.tensor()?)))
                .collect(),
        };
        for node in nodes() {
            shown.epsilons.extend(flow.epsilon(node)?);
            shown.activations.extend(flow.activation(node)?);
            shown.heads.extend(flow.heads(node)?);
            shown.has_softmax |= node.is("Softmax") || node.op.ends_with("Attention");
        }
    }
    let unread = config.model_type().and_then(|it| UNREAD.row(it)).map_or(&[][..], Vec::as_slice);
    let settings = |keys: &'static str| {
        let keys =
            keys.split(' ').filter(|key| !ignored.iter().chain(unread).any(|pattern| glob::matches(pattern, key)));
        keys.filter_map(|key| Some((key, config.value(key).filter(|it| !it.is_null())?))).collect_vec()
    };
    let number = |keys| settings(keys).first().and_then(|(_, value)| value.as_u64());
    let width =
        number("head_dim d_kv").or_else(|| number("hidden_size n_embd d_model dim")?.checked_div(number(HEADS)?));
    let faults = [
        shown.other_epsilon(&settings(EPSILONS)),
        shown.other_activation(settings(ACTIVATIONS).first(), number(LAYERS).unwrap_or(1)),
        shown.other_heads(&settings(HEADS), width).filter(|_| settings("head_ratio").is_empty()),
    ];
    let finding = |((key, value), found): ((&str, Value), String)| {
        let advice = format!("Export the model as its config builds it, or pass --ignore-setting {key}");
        Finding::different(
            Code::Setting,
            format!("{key} is {value} in the config, but the graph has {found}. {advice}."),
        )
    };
    Ok(faults.into_iter().flatten().map(finding).collect())
}

type Setting = (&'static str, Value);

impl Shown {
    fn other_epsilon(&self, settings: &[Setting]) -> Option<(Setting, String)> {
        let stated = settings.iter().filter_map(|(_, value)| value.as_f64()).collect_vec();
        let is_one_of = |&(shown, is_half): &(f64, bool), values: &[f64]| {
            values.iter().any(|it| (shown - it).abs() <= if is_half { LEAST_HALF.max(it * 1e-2) } else { it * 1e-5 })
        };
        let (right, others): (Vec<_>, Vec<_>) = self.epsilons.iter().partition(|it| is_one_of(it, &stated));
        let wrong = others.into_iter().find(|it| right.is_empty() || !is_one_of(it, &FIXED_EPSILONS))?;
        Some((
            settings.first().filter(|_| !stated.is_empty())?.clone(),
            format!("a norm with epsilon {}", figure(wrong.0)),
        ))
    }

    /// A head may have an activation of its own, so the config's must be there once for each layer.
    fn other_activation(&self, setting: Option<&Setting>, layers: u64) -> Option<(Setting, String)> {
        let name = setting?.1.as_str()?;
        let (wanted, _) = KINDS.iter().find(|(_, names)| names.split(' ').contains(&name))?;
        let (right, others): (Vec<&str>, Vec<&str>) = self.activations.iter().partition(|it| *it == wanted);
        let is_replaced = right.is_empty() || (right.len() as u64) < layers && others.len() >= right.len();
        Some((setting?.clone(), format!("the activation {}", others.first().filter(|_| is_replaced)?)))
    }

    fn other_heads(&self, settings: &[Setting], width: Option<u64>) -> Option<(Setting, String)> {
        let stated: Vec<_> = settings.iter().map(|(_, value)| value.as_u64()).collect::<Option<_>>()?;
        let fits = |heads: &[Option<u64>; 2]| match *heads {
            [Some(count), _] => stated.contains(&count),
            // Q, K and V may still be one tensor.
            [None, shown] => width.is_none_or(|width| shown == Some(width) || shown == width.checked_mul(3)),
        };
        let found = match *self.heads.first().filter(|_| self.has_softmax && !self.heads.iter().any(fits))? {
            [Some(count), _] => format!("{count} heads"),
            [None, width] => format!("heads of width {}", width?),
        };
        Some((settings.first()?.clone(), found))
    }
}

impl<'g> Flow<'g> {
    /// The node that computes an input of `node`, past casts.
    fn maker(&self, node: &Node, input: usize) -> Option<&'g Node> {
        let before = |node: &Node, input: usize| self.makers.get(&**node.inputs.get(input)?).copied();
        std::iter::successors(before(node, input), |it| before(it, 0)).take(4).find(|it| !it.is("Cast"))
    }

    /// The few numbers of a value, where they are constant. A shape may be joined from constants and sizes.
    fn numbers(&self, value: &str, depth: usize) -> Result<Vec<Option<f64>>> {
        if let Some(tensor) = self.constants.get(value).filter(|it| it.is_readable() && it.elements() <= 8) {
            return Ok(tensor.read_f64(&Region::whole(tensor.shape()))?.into_iter().map(Some).collect());
        }
        match self.makers.get(value).filter(|it| depth > 0 && it.inputs.len() <= 8) {
            Some(node) if node.is("Concat") => {
                node.inputs.iter().map(|it| self.numbers(it, depth - 1)).flatten_ok().collect()
            }
            Some(node) if ["Cast", "Identity", "Unsqueeze"].iter().any(|op| node.is(op)) && !node.inputs.is_empty() => {
                self.numbers(&node.inputs[0], depth - 1)
            }
            _ => Ok(vec![None]),
        }
    }

    fn scalar(&self, node: &Node) -> Result<Option<f64>> {
        let numbers: Vec<_> = node.inputs.iter().take(2).map(|it| self.numbers(it, 2)).try_collect()?;
        Ok(numbers.into_iter().find_map(|it| it.into_iter().exactly_one().ok()?))
    }

    fn epsilon(&self, node: &Node) -> Result<Option<(f64, bool)>> {
        if node.op.ends_with("LayerNormalization") || node.is("RMSNormalization") {
            return Ok(match node.attribute("epsilon") {
                Some(Attribute::Float(epsilon)) => Some((f64::from(*epsilon), false)),
                _ => node.domain.is_empty().then_some((1e-5, false)),
            });
        }
        let is_variance =
            |sum: &&Node| sum.is("Add") && (0..2).filter_map(|at| self.maker(sum, at)).any(|it| it.is("ReduceMean"));
        let Some(sum) = self.maker(node, 0).filter(|_| node.is("Sqrt")).filter(is_variance) else { return Ok(None) };
        let is_half = sum.inputs.iter().any(|it| self.constants.get(&**it).is_some_and(|it| it.dtype.width() == 2));
        Ok(self.scalar(sum)?.map(|epsilon| (epsilon, is_half)))
    }

    fn activation(&self, node: &Node) -> Result<Option<&'static str>> {
        let [exact, by_tanh, quick, relu, silu] = KINDS.map(|(kind, _)| Some(kind));
        let is_text = |name, text: &[u8]| matches!(node.attribute(name), Some(Attribute::Text(it)) if it == text);
        let factor = || self.maker(node, 0).filter(|it| it.is("Mul")).map_or(Ok(None), |it| self.scalar(it));
        let is_near = |value: Option<f64>, wanted: f64| value.is_some_and(|it| (it - wanted).abs() < 1e-2);
        Ok(match &*node.op {
            "Gelu" if is_text("approximate", b"tanh") => by_tanh,
            "Gelu" | "BiasGelu" | "Erf" => exact,
            "FastGelu" => by_tanh,
            "Tanh" if is_near(factor()?, std::f64::consts::FRAC_2_PI.sqrt()) => by_tanh,
            "Sigmoid" if is_near(factor()?, 1.702) => quick,
            "QuickGelu" | "Swish" if matches!(node.attribute("alpha"), Some(Attribute::Float(1.0))) => silu,
            "QuickGelu" => quick,
            "Swish" => silu,
            "Mul" => {
                let gates = |at: usize| {
                    self.maker(node, at)
                        .is_some_and(|it| it.is("Sigmoid") && it.inputs.first() == node.inputs.get(1 - at))
                };
                silu.filter(|_| gates(0) || gates(1))
            }
            "Relu" => relu,
            _ => relu.filter(|_| is_text("activation", b"Relu")),
        })
    }

    /// Attention reshapes a projection to batch × length × heads × width, and then moves the heads forward.
    fn heads(&self, node: &Node) -> Result<Option<[Option<u64>; 2]>> {
        if let Some(count) = node.integer("num_heads").or(node.integer("q_num_heads")) {
            return Ok(Some([count.try_into().ok(), None]));
        }
        let is_forward = matches!(node.attribute("perm"), Some(Attribute::Ints(axes)) if matches!(axes[..], [0, 2, 1, 3] | [0, 2, 3, 1]));
        let has_weight = |it: &Node| it.inputs.iter().any(|input| self.constants.contains_key(&**input));
        let is_projection = |it: &Node| {
            it.is("Split") || has_weight(it) && ["Add", "MatMul", "Gemm", "Slice"].iter().any(|op| it.op.ends_with(op))
        };
        let reshape = self
            .maker(node, 0)
            .filter(|it| is_forward && it.is("Reshape") && self.maker(it, 0).is_some_and(is_projection));
        let Some(shape) = reshape.and_then(|it| it.inputs.get(1)) else { return Ok(None) };
        let size = |size: Option<f64>| size.filter(|it| *it > 0.0).map(|it| it as u64);
        Ok(match self.numbers(shape, 4)?[..] {
            [_, _, count, width] => Some([size(count), size(width)]).filter(|it| *it != [None, None]),
            _ => None,
        })
    }
}
