//! Splits one comparison across machines that do not communicate.
//!
//! Each makes the same plan, judges its share and stores its [`Measurements`]. Joined, these equal the measurements of
//! a single machine, and the report is built from them in the same way.

mod identity;
mod join;
mod measurements;
mod partition;
mod record;

use std::fmt;

use samemodel_base::fault::{Code, Fault, Result};

pub use identity::Identity;
pub use join::join;
pub use measurements::{Diagnosis, Measurements};
pub use record::{Record, Results, Stored};

/// Far more than any scheduler allows in one array.
const MOST_PARTS: u32 = 1_000_000;

/// One share of a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// From 1 to `count`.
    number: u32,
    count: u32,
}

impl Part {
    /// The whole comparison as a single part.
    pub const ONLY: Self = Self { number: 1, count: 1 };

    pub fn new(number: u32, count: u32) -> Result<Self> {
        let why = match number {
            _ if !(1..=MOST_PARTS).contains(&count) => format!("N must be from 1 to {MOST_PARTS}."),
            0 => format!(
                "parts count from 1, so they are 1/{count} to {count}/{count}. Add 1 to an index that counts from 0, such \
                 as JOB_COMPLETION_INDEX; with Slurm, use --array=1-{count}."
            ),
            _ if number > count => {
                format!("the parts are 1/{count} to {count}/{count}. Give this part's number first.")
            }
            _ => return Ok(Self { number, count }),
        };
        Err(Fault::error(Code::Usage, format!("--part {number}/{count} does not exist: {why}")))
    }

    /// The first part also does all work that cannot be split.
    pub fn is_first(self) -> bool {
        self.number == 1
    }

    /// Its index from 0, and the count.
    pub fn index_of_count(self) -> (u64, u64) {
        ((self.number - 1).into(), self.count.into())
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.number, self.count)
    }
}

/// A 128-bit BLAKE3 digest of the value's JSON.
fn digest(value: &impl serde::Serialize) -> String {
    let mut hasher = std::io::BufWriter::new(blake3::Hasher::new());
    serde_json::to_writer(&mut hasher, value).expect("only strings, numbers and lists are hashed");
    let hasher = hasher.into_inner().expect("a hasher takes any bytes");
    hasher.finalize().to_hex()[..32].to_owned()
}
