//! bitsandbytes: NF4 and FP4 in blocks, whose scales may be quantised in turn, and LLM.int8.

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dtype, Extras, Groups, Levels, Packing, Precision, Scaled, Tensor};
use serde::Deserialize;
use serde_json::Value as Json;

use super::coverage::{Coverage, SkipList};
use super::parts::{self, Parts, unpacked};
use super::{QuantScheme, contradiction, settings, unsupported};

/// The library's kernels use these tables, whatever `quant_map` a file holds.
struct Table {
    name: &'static str,
    values: [f32; 16],
    /// See [`Levels::Table`].
    finest: f32,
    slope: f32,
}

#[rustfmt::skip]
const TABLES: [Table; 2] = [
    Table {
        name: "nf4",
        values: [
            -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
            0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
        ],
        finest: 0.092,
        slope: 0.252,
    },
    Table {
        name: "fp4",
        values: [
            0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
            -0.0, -1.0 / 192.0, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25,
        ],
        finest: 0.147,
        slope: 0.232,
    },
];

/// A quantised scale is the mean of all scales plus a code, so one that is near zero is as coarse as this many means.
const COARSEST_NESTED_SCALE: f64 = 8.0;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    load_in_4bit: bool,
    bnb_4bit_quant_type: Option<String>,
    llm_int8_skip_modules: Option<Vec<String>>,
}

/// The JSON that a tensor holds beside each 4-bit weight.
#[derive(Deserialize)]
struct State {
    quant_type: String,
    blocksize: u64,
    shape: [u64; 2],
    nested_blocksize: Option<u64>,
    nested_offset: Option<f32>,
}

struct Scheme {
    /// `None` for 8 bits.
    table: Option<&'static Table>,
    skipped: SkipList,
}

pub fn read(json: &Json, _: &Folder) -> Result<Box<dyn QuantScheme>> {
    let Settings { load_in_4bit, bnb_4bit_quant_type: name, llm_int8_skip_modules } = settings(json)?;
    if load_in_4bit == (json["load_in_8bit"] == true) {
        return Err(contradiction("exactly one of load_in_4bit and load_in_8bit must be true"));
    }
    let name = name.as_deref().unwrap_or("fp4");
    let table =
        || TABLES.iter().find(|it| it.name == name).ok_or_else(|| unsupported(format_args!("the type `{name:.40}`")));
    Ok(Box::new(Scheme {
        table: load_in_4bit.then(table).transpose()?,
        skipped: SkipList::new(llm_int8_skip_modules)?,
    }))
}

impl QuantScheme for Scheme {
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String> {
        // With bnb_4bit_quant_storage, the bytes may be held as floats.
        let is_packed = matches!(tensor.shape(), [(2..), 1]) && self.table.is_some() || tensor.dtype.width() == 1;
        (is_packed && name.ends_with(".weight")).then(|| name.to_owned())
    }

    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        match self.table {
            Some(table) => table.decode(parts),
            None => int8(parts),
        }
    }

    fn coverage(&self, module: &str) -> Coverage {
        self.skipped.coverage(module)
    }

    fn activations(&self) -> Option<String> {
        self.table.is_none().then(|| "int8".to_owned())
    }
}

/// `SCB` is the peak of each row.
fn int8(parts: &mut Parts) -> Result<Tensor> {
    let (codes, scales) = (parts.codes.clone(), parts::times(parts.needs("SCB")?, 1.0 / 127.0)?);
    if codes.dtype != Dtype::I8 {
        return Err(contradiction(format!("its codes are {}, where the config calls for i8", codes.dtype)));
    }
    if let Some(format) = parts.beside("weight_format")
        && !parts::seems_all(format, 0.0)?
    {
        return Err(unsupported("a weight_format other than rows"));
    }
    let scaled = Scaled { groups: Groups::of_runs(codes.shape(), u64::MAX), codes, scales, zeros: None };
    parts.finish(scaled, parts::precision(Dtype::I8, 8), Extras::default())
}

impl Table {
    fn decode(&self, parts: &mut Parts) -> Result<Tensor> {
        let text = parts::values(parts.needs(&format!("weight.quant_state.bitsandbytes__{}", self.name))?)?;
        let state: State = serde_json::from_slice(&text.into_iter().map(|byte| byte as u8).collect_vec())
            .map_err(|error| contradiction(format!("its quant_state cannot be read: {error}")))?;
        let stored = parts::values(parts.needs("weight.quant_map")?)?;
        let is_own = |(stored, &own): (&f64, &f32)| (stored - f64::from(own)).abs() < 1e-4;
        if state.quant_type != self.name || stored.len() != 16 || !stored.iter().zip(&self.values).all(is_own) {
            return Err(contradiction(format!("its quant_state or quant_map is not that of {}", self.name)));
        }
        let ([rows, columns], per_word) = (state.shape, 2 * parts.codes.dtype.width() as u64);
        if !columns.is_multiple_of(per_word) || !state.blocksize.is_power_of_two() {
            return Err(unsupported(format_args!("a row of {columns} values in blocks of {}", state.blocksize)));
        }
        let misfit =
            |what| contradiction(format!("its {what} do not fit the shape {:?} of its quant_state", state.shape));
        let words = parts.codes.reshaped(&[rows, columns / per_word]).ok_or_else(|| misfit("codes"))?;
        let codes = unpacked("codes", &words, Packing::RowsHighFirst, 4, columns)?;
        let codes = codes.looked_up(|code| self.values[usize::from(code & 15)]).ok_or_else(|| misfit("codes"))?;

        // Blocks run on from one row to the next, so they are cut into runs that divide a row.
        let run = state.blocksize.min(1 << columns.trailing_zeros().min(32));
        let (groups, runs) = (Groups::of_runs(&state.shape, run), [codes.elements() / run]);
        let by_run = |scales: Tensor| match run == state.blocksize {
            true => scales.reshaped(&groups.grid),
            false => scales.spread(&runs, &Groups::of_runs(&runs, state.blocksize / run))?.reshaped(&groups.grid),
        };
        let [scales, bounding] = self.scales(parts, &state)?.map(|it| by_run(it).ok_or_else(|| misfit("scales")));
        let precision = Precision {
            name: self.name.to_owned(),
            levels: Levels::Table { finest: self.finest, slope: self.slope },
            granted_scale: COARSEST_NESTED_SCALE * f64::from(state.nested_offset.unwrap_or(0.0)),
            ..parts::precision(Dtype::U8, 4)
        };
        let extras = Extras { bounding_scales: Some(bounding?), ..Extras::default() };
        parts.finish(Scaled { codes, scales: scales?, zeros: None, groups }, precision, extras)
    }

    /// Each block's peak, and a scale whose finest step also covers the error of that peak.
    fn scales(&self, parts: &mut Parts, state: &State) -> Result<[Tensor; 2]> {
        let peaks = parts.needs("weight.absmax")?;
        let Some((length, offset)) = state.nested_blocksize.zip(state.nested_offset) else {
            return Ok([peaks.clone(), peaks.clone()]);
        };
        let (outer, map) =
            (parts.needs("weight.nested_absmax")?, parts::values(parts.needs("weight.nested_quant_map")?)?);
        let misfit = || contradiction("its absmax does not fit its nested_absmax and nested_quant_map");
        let map: [f64; 256] = map.try_into().map_err(|_| misfit())?;
        let value = |code: u8| map[usize::from(code)] as f32;
        let gap = |code: u8| (value(code.saturating_add(1)) - value(code.saturating_sub(1))).abs() / 2.0;
        let groups = Groups::of_runs(peaks.shape(), length);
        let decode = |gaps: f32| {
            let codes = peaks.looked_up(|code| value(code) + gaps * gap(code));
            codes?.times(outer, Some(&Tensor::filled(&groups.grid, offset)), &groups)
        };
        Ok([decode(0.0).ok_or_else(misfit)?, decode(2.0 / self.finest).ok_or_else(misfit)?])
    }
}
