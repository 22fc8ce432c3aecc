//! Live blocks by site and epoch, and the trend of each site.
#![forbid(unsafe_code)]

use serde::Serialize;

use crate::types::{Epoch, SiteId};

/// Where and when a block was made. Whoever keeps the block keeps this, and returns it at the free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Birth {
    pub site: SiteId,
    pub epoch: Epoch,
}

/// The books of one memory.
#[derive(Debug, Default)]
pub struct Ledger {
    epoch: Epoch,
    live: u64,
}

impl Ledger {
    #[inline]
    pub fn allocated(&mut self, site: SiteId, bytes: u64) -> Birth {
        self.live += bytes;
        Birth { site, epoch: self.epoch }
    }

    #[inline]
    pub fn freed(&mut self, _birth: Birth, bytes: u64) {
        self.live -= bytes;
    }
}
