//! Holds a pipeline's scheduler to the `betas` that a single file stores.

use samemodel_base::bytes::Memory;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Dtype, Tensor};

use crate::package::Package;
use crate::report::Finding;
use crate::settings;

const MOST_STEPS: u64 = 100_000;
/// Files keep the schedule in as few as 16 bits.
const TOLERANCE: Tolerance = Tolerance { relative: 0.01, ..Tolerance::UP_TO_A_CAST };

pub fn compare(file: &Package, pipeline: &Package, meter: &Meter) -> Result<Option<Finding>> {
    let Some(folder) = pipeline.folder().filter(|_| file.loaded.is_empty() && !pipeline.loaded.is_empty()) else {
        return Ok(None);
    };
    let Some((_, stored)) = file.model.tensors().find(|(name, _)| ["betas", "state_dict.betas"].contains(name)) else {
        return Ok(None);
    };
    let steps = stored.elements().min(MOST_STEPS);
    let agrees = match settings::noise_schedule(folder, steps)? {
        Some(betas) => {
            let bytes = Memory::blob("the scheduler", betas.into_iter().flat_map(f64::to_le_bytes).collect());
            let configured = Tensor::contiguous("betas", Dtype::F64, [steps][..].into(), bytes, 0)?;
            meter.prove(&[Claim::agrees(configured, stored.clone(), TOLERANCE)])? == [true]
        }
        None => !folder.list()?.iter().any(|it| it.name == "scheduler"),
    };
    let message = "The scheduler's config does not give the `betas` of the single file. Correct beta_start, beta_end, \
                   beta_schedule or num_train_timesteps, or pass --ignore-setting betas if that is meant.";
    Ok((!agrees).then(|| Finding::different(Code::Setting, message)))
}
