//! A pretend training job: blocks, lines and epochs, with nothing behind them.

use crate::ledger::{Birth, Ledger, Moment, Trend, Trends};
use crate::types::{LineId, SiteId};

/// Sites 0 to 9 belong to line 0, 10 to 19 to line 1, and so on.
const SITES_PER_LINE: u32 = 10;

#[derive(Clone, Copy)]
pub struct Block(Birth, pub u64);

#[derive(Default)]
pub struct Job {
    pub epoch: u32,
    /// The work in the open epoch.
    pub length: Option<f64>,
    /// Blocks that the job has put aside.
    pub kept: Vec<Block>,
    ledger: Ledger,
    trends: Trends,
    clock: f64,
    sites: u32,
    random: u64,
}

impl Job {
    pub fn seeded(seed: u64) -> Self {
        Self { random: seed.wrapping_mul(0xd134_2543_de82_ef95), ..Self::default() }
    }

    /// SplitMix64.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % limit
    }

    /// A size between a fifth of `typical` and nearly twice it.
    pub fn ragged(&mut self, typical: u64) -> u64 {
        (typical / 5 + self.below(typical * 8 / 5)).next_multiple_of(512)
    }

    pub fn make(&mut self, site: u32, bytes: u64) -> Block {
        self.sites = self.sites.max(site + 1);
        Block(self.ledger.allocated(SiteId(site), bytes), bytes)
    }

    pub fn free(&mut self, block: Block) {
        self.ledger.freed(block.0, block.1);
    }

    pub fn keep(&mut self, site: u32, bytes: u64) {
        let block = self.make(site, bytes);
        self.kept.push(block);
    }

    /// Frees the oldest kept blocks, leaving `count`.
    pub fn keep_only(&mut self, count: usize) {
        for _ in count..self.kept.len() {
            let oldest = self.kept.remove(0);
            self.free(oldest);
        }
    }

    /// Assigns to a variable: the old block dies after the new one is made.
    pub fn assign(&mut self, variable: &mut Option<Block>, site: u32, bytes: u64) {
        if let Some(old) = variable.replace(self.make(site, bytes)) {
            self.free(old);
        }
    }

    pub fn close(&mut self, is_final: bool) -> Vec<Trend> {
        let statement = self.ledger.close();
        let line_of: Vec<_> = (0..self.sites).map(|site| LineId(site / SITES_PER_LINE)).collect();
        let length = self.length.unwrap_or(1.0);
        self.clock += length;
        let now = Moment { epoch: statement.epoch, length, clock: self.clock };
        let observe = if is_final { Trends::observe_final } else { Trends::observe };
        observe(&mut self.trends, now, &statement.by_line(&line_of));
        self.epoch += 1;
        self.trends.standing().to_vec()
    }

    /// Runs some epochs, and returns the trends that stood after each.
    pub fn run(&mut self, epochs: u32, mut body: impl FnMut(&mut Self)) -> Vec<Vec<Trend>> {
        let epoch = |_| {
            body(self);
            self.close(false)
        };
        (0..epochs).map(epoch).collect()
    }
}
