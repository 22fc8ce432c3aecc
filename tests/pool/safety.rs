//! Random jobs on random devices, checked against the shadow model after every step.

use std::collections::BTreeSet;
use std::sync::Arc;

use caulk::driver::DriverError;
use caulk::pool::{BlockState, Config, Footprint, Freed, Pool, Refusal, Spill};
use caulk::types::{Address, GIB, MIB, Stream};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::shadow::{REMOTE, STREAMS, Shadow, stream};

#[derive(Clone, Debug)]
struct Setup {
    capacity: u64,
    aliases: bool,
    has_fences: bool,
    streams: usize,
}

#[derive(Clone, Debug)]
enum Step {
    /// `scale` runs from one byte to a third of the device, on a logarithmic scale.
    Allocate {
        scale: f64,
        stream: Index,
        spill: Option<Spill>,
    },
    Free(Index),
    /// `offset` picks an address inside the block.
    Share {
        block: Index,
        offset: Index,
        stream: usize,
    },
    /// To another process.
    Send(Index),
    Finish {
        stream: usize,
        launches: u64,
    },
    Capture(bool),
    EmptyCache,
    ShedHostPages,
    /// Sets the limit to this many eighths of the device.
    Limit(u64),
    Fail {
        after: u32,
        error: DriverError,
    },
}

fn setups() -> impl Strategy<Value = Setup> {
    let often = || prop::bool::weighted(0.8);
    (select(&[64 * MIB, GIB, 5 * GIB, 20 * GIB]), often(), often(), 1..=REMOTE)
        .prop_map(|(capacity, aliases, has_fences, streams)| Setup { capacity, aliases, has_fences, streams })
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let errors =
        [DriverError::OutOfMemory, DriverError::Failed { call: "a call", code: 9999, name: "unknown" }];
    let step = prop_oneof![
        40 => (prop_oneof![0.0..1.0, 0.8..1.0], any::<Index>()).prop_map(|(scale, stream)| Step::Allocate { scale, stream, spill: None }),
        10 => (0.6..1.0, any::<Index>(), select(&[Spill::Overflow, Spill::Whole])).prop_map(|(scale, stream, spill)| Step::Allocate { scale, stream, spill: Some(spill) }),
        44 => any::<Index>().prop_map(Step::Free),
        10 => (any::<[Index; 2]>(), 0..STREAMS).prop_map(|([block, offset], stream)| Step::Share { block, offset, stream }),
        8 => any::<Index>().prop_map(Step::Send),
        20 => (0..STREAMS, 1..40u64).prop_map(|(stream, launches)| Step::Finish { stream, launches }),
        3 => prop::bool::weighted(0.25).prop_map(Step::Capture),
        1 => Just(Step::EmptyCache),
        2 => Just(Step::ShedHostPages),
        1 => (4..=8u64).prop_map(Step::Limit),
        3 => (0..24u32, select(errors.to_vec())).prop_map(|(after, error)| Step::Fail { after, error }),
    ];
    prop::collection::vec(step, 1..400)
}

struct Live {
    address: Address,
    requested: u64,
    stream: usize,
    shared_with: Vec<usize>,
    tag: u32,
    /// What a receiver has mapped. The pool has the other reference.
    sent: Option<Arc<Footprint>>,
}

struct Job {
    pool: Pool<Shadow, u32>,
    setup: Setup,
    limit: u64,
    live: Vec<Live>,
    made: u32,
}

impl Job {
    fn new(setup: Setup) -> Self {
        let shadow = Shadow::new(setup.capacity, if setup.aliases { 4 } else { 1 }, setup.has_fences);
        let pool = Pool::new(shadow, Config { limit: setup.capacity, aliases: setup.aliases });
        Self { pool, limit: setup.capacity, setup, live: Vec::new(), made: 0 }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Allocate { scale, stream, spill } => {
                self.allocate(
                    (self.setup.capacity as f64 / 3.0).powf(scale) as u64,
                    stream.index(self.setup.streams),
                    spill,
                );
            }
            Step::Free(_) | Step::Share { .. } | Step::Send(_) if self.live.is_empty() => {}
            Step::Free(block) => self.free(block.index(self.live.len())),
            Step::Share { block, offset, stream: user } => {
                let block = block.get_mut(&mut self.live);
                let inside = Address(block.address.0 + offset.index(block.requested as usize) as u64);
                self.pool.record_stream(if user % 2 == 0 { block.address } else { inside }, stream(user));
                self.pool.driver().launch(user);
                block.shared_with.push(user);
            }
            Step::Send(block) => {
                let block = block.get_mut(&mut self.live);
                let footprint = Arc::new(self.pool.footprint(block.address).unwrap());
                self.pool.keep_export(block.address, Box::new(footprint.clone()));
                assert!(block.sent.replace(footprint.clone()).is_none_or(|earlier| earlier == footprint));
            }
            Step::Finish { stream, launches } => self.pool.driver().finish(stream, launches),
            Step::Capture(open) => {
                self.pool.driver().is_capturing = open;
                self.pool.set_capturing(open);
                if open {
                    self.pool.withhold_for_graph();
                }
            }
            Step::EmptyCache => {
                self.settle();
                // An injected failure may stop it half way, which must be harmless.
                let _ = self.pool.trim();
            }
            Step::ShedHostPages => _ = self.pool.shed_host_pages(),
            Step::Limit(eighths) => {
                self.limit = self.setup.capacity / 8 * eighths;
                self.pool.set_limit(self.limit);
            }
            Step::Fail { after, error } => self.pool.driver().failure = Some((after, error)),
        }
    }

    fn settle(&mut self) {
        self.pool.stop_withholding();
        while let Some(wait) = self.pool.settle(Stream::DEFAULT) {
            self.pool.driver().wait(wait.event);
            self.pool.waited(wait);
        }
    }

    fn allocate(&mut self, requested: u64, on: usize, spill: Option<Spill>) {
        let (tag, failures, reserved) =
            (self.made, self.pool.driver().failures_made, self.pool.reserved_bytes());
        self.made += 1;
        let place = |pool: &mut Pool<Shadow, u32>| match spill {
            None => pool.allocate(requested, stream(on).stream, |_| tag),
            Some(spill) => {
                pool.place_spilled(requested, stream(on).stream, spill).map(|at| pool.fill(at, |_| tag))
            }
        };
        let mut placed = place(&mut self.pool);
        if placed.is_err() {
            self.settle();
            placed = place(&mut self.pool);
        }
        assert!(self.pool.reserved_bytes() <= self.limit.max(reserved), "grew past the limit");
        let shadow = self.pool.driver();
        match placed {
            Ok(address) => {
                shadow.block_allocated(address, requested, on);
                match spill {
                    None => assert_eq!(shadow.on_host(address, requested), 0),
                    Some(Spill::Whole) => assert_eq!(shadow.on_host(address, requested), requested),
                    Some(Spill::Overflow) => {}
                }
                shadow.launch(on);
                self.live.push(Live {
                    address,
                    requested,
                    stream: on,
                    shared_with: Vec::new(),
                    tag,
                    sent: None,
                });
            }
            Err(_) if shadow.failures_made > failures || shadow.is_capturing => {}
            Err(Refusal::Driver(DriverError::HostIsFull { spare })) if spill.is_some() => {
                assert!(requested + 2 * (self.setup.capacity / 512).max(2 * MIB) > spare);
            }
            Err(refusal) => {
                // A block can straddle a page at each end, and less than a page may be left unused.
                let page = (self.setup.capacity / 512).max(2 * MIB);
                assert_eq!(refusal, Refusal::Full);
                assert!(
                    self.pool.busy_bytes() + requested + 3 * page > self.limit,
                    "refused with room to spare"
                );
            }
        }
    }

    fn free(&mut self, index: usize) {
        let Live { address, requested, stream, shared_with, tag, sent } = self.live.swap_remove(index);
        self.pool.driver().block_freeing(address, requested, stream, &shared_with);
        assert_eq!(
            self.pool.free(address),
            Some(Freed { size: requested.next_multiple_of(512), requested, tag })
        );
        assert_eq!(self.pool.free(address), None);
        assert!(sent.is_none_or(|sent| Arc::strong_count(&sent) == 1), "an export outlives its block");
    }

    fn check(&mut self) {
        self.pool.check_invariants();
        assert_eq!(self.pool.reserved_bytes(), self.pool.driver().used());
        assert_eq!(self.pool.host_bytes(), self.pool.driver().used_on_host());
        let expected: BTreeSet<_> = self.live.iter().map(|block| (block.address, block.tag)).collect();
        assert_eq!(
            self.pool.live_blocks().map(|(address, _, tag)| (address, tag)).collect::<BTreeSet<_>>(),
            expected
        );
        let mut exported: BTreeSet<_> = self.pool.exported_blocks().map(|(address, _)| address).collect();
        for block in &self.live {
            assert_eq!(exported.remove(&block.address), block.sent.is_some());
            if let Some(footprint) = &block.sent {
                assert_eq!(Arc::strong_count(footprint), 2);
                self.pool.driver().check_footprint(block.address, block.requested, footprint);
            }
        }
        assert!(exported.is_empty());

        let segments = self.pool.segments();
        assert!(
            segments.iter().map(|segment| segment.size).sum::<u64>()
                <= self.pool.reserved_bytes() + self.pool.host_bytes()
        );
        assert!(
            segments
                .iter()
                .all(|segment| segment.blocks.iter().map(|block| block.size).sum::<u64>() == segment.size)
        );
        let shown = segments
            .iter()
            .flat_map(|segment| &segment.blocks)
            .filter(|block| block.state == BlockState::Live);
        assert_eq!(shown.map(|block| (block.address, block.tag.unwrap())).collect::<BTreeSet<_>>(), expected);
    }

    /// Ends the job in good order, after which the driver must have everything back.
    fn end(mut self) {
        self.pool.driver().failure = None;
        self.take(Step::Capture(false));
        while !self.live.is_empty() {
            self.free(0);
        }
        self.settle();
        self.pool.trim().unwrap();
        self.check();
        assert!(self.pool.driver().holds_nothing());
    }
}

proptest! {
    // PROPTEST_CASES runs more.
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_job_makes_the_pool_break_a_rule_or_lose_anything(setup in setups(), steps in steps()) {
        let mut job = Job::new(setup);
        for step in steps {
            job.take(step);
            job.check();
        }
        job.end();
    }
}
