//! The second stage: one reader for each format.

pub mod json;
