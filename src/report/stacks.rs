//! Whole stacks for a record's profile, with each frame given once.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::Serialize;

use crate::sites::{self, Frame, Origin};
use crate::types::SiteId;

#[derive(Debug, Default, Serialize)]
pub struct Stacks {
    /// File, line, function, and whether it is the user's own code.
    frames: Vec<(Arc<str>, u32, Arc<str>, bool)>,
    /// For each site, its indices into `frames` from the innermost.
    stacks: Vec<(Vec<usize>, Origin)>,
}

impl Stacks {
    pub fn of(ids: impl IntoIterator<Item = SiteId>) -> Self {
        let mut table = Self::default();
        let mut indices = HashMap::new();
        for site in ids.into_iter().map(sites::describe) {
            let index = |frame: &Arc<Frame>| {
                *indices.entry(frame.clone()).or_insert_with(|| {
                    let described = (frame.file.clone(), frame.line, frame.function.clone(), frame.is_user());
                    table.frames.push(described);
                    table.frames.len() - 1
                })
            };
            let stack = site.frames.iter().map(index).collect();
            table.stacks.push((stack, site.line.origin));
        }
        table
    }
}
