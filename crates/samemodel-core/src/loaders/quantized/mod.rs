//! Decodes quantised checkpoints, so that every later stage sees float weights under their usual names.

mod parts;
mod scale_tensors;

use foldhash::{HashMap, HashSet};
use parts::Parts;
use samemodel_tensor::model::{Item, Model, Tensor, Value};

/// One way to store quantised weights as several tensors.
trait QuantScheme: Sync {
    /// The name of the weight whose codes are in this tensor, if it holds any.
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String>;

    /// A tensor that decodes each block as it is read, and whose `Quantization` says how near it can get.
    fn decode(&self, parts: &mut Parts) -> Option<Tensor>;
}

const SCHEMES: [&dyn QuantScheme; 1] = [&scale_tensors::ScaleTensors];

/// A model whose quantised weights read as floats.
pub struct Decoded {
    pub model: Model,
    /// The scales of activations, which have no stored tensor.
    pub activation_scales: Vec<Item>,
}

/// `None` if no scheme finds a weight.
pub fn decode(model: &Model) -> Option<Decoded> {
    SCHEMES.into_iter().find_map(|scheme| decode_with(scheme, model))
}

fn decode_with(scheme: &dyn QuantScheme, model: &Model) -> Option<Decoded> {
    let items = model.items.iter().enumerate();
    let mut coded = items
        .filter_map(|(at, item)| Some((at, scheme.weight_of(&item.name, item.tensor()?)?, item.tensor()?)))
        .peekable();
    coded.peek()?;
    let readable = model.items.iter().filter(|item| item.tensor().is_some_and(Tensor::is_readable));
    let by_name: HashMap<&str, &Item> = readable.map(|item| (&*item.name, item)).collect();
    let (mut decoded, mut taken) = (None, HashSet::default());
    for (at, weight, codes) in coded {
        let mut parts = Parts::new(&weight, codes, &by_name);
        let Some(tensor) = scheme.decode(&mut parts) else { continue };
        let decoded = decoded.get_or_insert_with(|| Decoded { model: model.clone(), activation_scales: Vec::new() });
        taken.extend(parts.companions());
        decoded.activation_scales.extend(parts.activation_scales.into_iter().cloned());
        (decoded.model.items[at].name, decoded.model.items[at].value) = (weight, Value::Tensor(tensor));
    }
    decoded.iter_mut().for_each(|decoded| decoded.model.items.retain(|item| !taken.contains(&item.name)));
    decoded
}
