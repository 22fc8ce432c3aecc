//! The counters against a shadow that keeps every block and works each figure out the slow way.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::ledger::{Birth, Figures, Ledger};
use crate::types::{LineId, SiteId, Tally};

const SITES: u32 = 6;

#[derive(Clone, Debug)]
enum Step {
    Allocate(SiteId, u64),
    Free(Index),
    Close,
}

#[derive(Clone, Copy)]
struct Block {
    site: SiteId,
    bytes: u64,
    epoch: u32,
    birth: Birth,
}

struct Shadow {
    epoch: u32,
    /// The live blocks at each moment of the open epoch.
    moments: Vec<Vec<Block>>,
    born: Vec<Block>,
}

fn tally<'a>(blocks: impl IntoIterator<Item = &'a Block>, site: SiteId) -> Tally {
    let mut tally = Tally::default();
    blocks.into_iter().filter(|block| block.site == site).for_each(|block| tally.add(block.bytes));
    tally
}

fn total(blocks: &[Block]) -> u64 {
    blocks.iter().map(|block| block.bytes).sum()
}

impl Shadow {
    fn live(&self) -> &Vec<Block> {
        self.moments.last().unwrap()
    }

    fn peak(&self) -> &Vec<Block> {
        self.moments.iter().rev().max_by_key(|blocks| total(blocks)).unwrap()
    }

    fn figures(&self, site: SiteId) -> Figures {
        let sizes = || self.born.iter().filter(|block| block.site == site).map(|block| block.bytes);
        Figures {
            live: tally(self.live(), site),
            young: tally(self.live().iter().filter(|block| block.epoch == self.epoch), site),
            born: tally(&self.born, site),
            at_peak: tally(self.peak(), site),
            opening: tally(&self.moments[0], site),
            floor: self.moments.iter().map(|blocks| tally(blocks, site).bytes).min().unwrap(),
            smallest: sizes().min().unwrap_or(u64::MAX),
            largest: sizes().max().unwrap_or(0),
            shrank: !sizes().is_sorted(),
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => (0..SITES, 0..9_u64).prop_map(|(site, size)| Step::Allocate(SiteId(site), size * 512)),
        9 => any::<Index>().prop_map(Step::Free),
        1 => Just(Step::Close),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_figure_matches_the_shadow_after_every_step(steps in prop::collection::vec(step(), 1..200)) {
        let mut ledger = Ledger::default();
        let mut shadow = Shadow { epoch: 0, moments: vec![Vec::new()], born: Vec::new() };
        for step in steps {
            let mut live = shadow.live().clone();
            match step {
                Step::Allocate(site, bytes) => {
                    let block = Block { site, bytes, epoch: shadow.epoch, birth: ledger.allocated(site, bytes) };
                    live.push(block);
                    shadow.born.push(block);
                }
                Step::Free(_) if live.is_empty() => {}
                Step::Free(which) => {
                    let block = live.swap_remove(which.index(live.len()));
                    ledger.freed(block.birth, block.bytes);
                }
                Step::Close => {
                    prop_assert_eq!(ledger.statement().sites, ledger.close().sites);
                    shadow = Shadow { epoch: shadow.epoch + 1, moments: Vec::new(), born: Vec::new() };
                }
            }
            shadow.moments.push(live);

            ledger.check_invariants();
            let statement = ledger.statement();
            let all = (0..SITES).map(SiteId).map(|site| (site, shadow.figures(site)));
            let active: Vec<_> = all.filter(|(_, figures)| *figures != Figures::default()).collect();
            prop_assert_eq!(&statement.sites, &active);
            prop_assert_eq!((statement.epoch.0, statement.peak), (shadow.epoch, total(shadow.peak())));

            let lines = statement.by_line(&[0, 1, 1, 2, 2, 2].map(LineId));
            let by_line: u64 = lines.iter().map(|(_, figures)| figures.total.live.bytes).sum();
            prop_assert_eq!(by_line, total(shadow.live()));
        }
    }
}
