//! The objects that a pickle may refer to again.

use foldhash::HashMap;

use super::Object;

pub enum Memo {
    All(Vec<Option<Object>>),
    /// Only the indices that are known to be fetched, and how many were stored in all.
    Fetched(HashMap<u64, Option<Object>>, u64),
}

impl Memo {
    pub fn len(&self) -> u64 {
        match self {
            Self::All(objects) => objects.len() as u64,
            Self::Fetched(_, count) => *count,
        }
    }

    /// Whether the object was kept.
    #[inline]
    pub fn put(&mut self, index: u64, object: Object) -> bool {
        let slot = match self {
            Self::All(objects) => {
                objects.resize(objects.len().max(index as usize + 1), None);
                objects.get_mut(index as usize)
            }
            Self::Fetched(objects, count) => {
                *count = (index + 1).max(*count);
                objects.get_mut(&index)
            }
        };
        slot.map(|slot| *slot = Some(object)).is_some()
    }

    pub fn get(&self, index: u64) -> Option<Object> {
        match self {
            Self::All(objects) => *objects.get(index as usize)?,
            Self::Fetched(objects, _) => *objects.get(&index)?,
        }
    }
}
