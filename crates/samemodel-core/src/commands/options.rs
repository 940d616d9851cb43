//! Converts the options of a comparison into the values that its stages use.

use samemodel_base::bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::measure::Tolerance;

use crate::options::{CompareOptions, Requirement};
use crate::pairing::rules::Rules;
use crate::report::{Gate, Verdict};

impl Requirement {
    pub(super) fn verdict(self) -> Verdict {
        if self == Self::Identical { Verdict::Identical } else { Verdict::Equivalent }
    }
}

impl CompareOptions {
    pub(super) fn gate(&self) -> Gate {
        Gate { strict: self.strict, require: self.require.map(Requirement::verdict) }
    }

    pub(super) fn tolerance(&self) -> Result<Tolerance> {
        if ![self.rtol, self.atol].iter().all(|value| value.is_finite() && *value >= 0.0) {
            return Err(Fault::error(Code::Usage, "--rtol and --atol must be finite and not negative."));
        }
        Ok(Tolerance {
            absolute: self.atol,
            relative: self.rtol,
            allow_rounding: self.allow_cast,
            allow_quantized: self.allow_quantized,
        })
    }

    pub(super) fn read_rules(&self) -> Result<Rules> {
        let from_file = self.rules.as_deref().map(|path| Rules::read(&*bytes::open_local(path)?)).transpose()?;
        from_file.unwrap_or_default().with_renames(&self.rename)
    }
}
