//! Tells when the whole device has finished the work that it had at a free.
//!
//! Each free is stamped with the current generation. Recording a fence ends that generation, and when the
//! fence passes, so have all stamps up to it. Fences are recorded only for a while after the pool wished
//! for one, so a loop that has settled on one stream records none.

use std::collections::VecDeque;

use super::knob;
use crate::driver::{Driver, Event};
use crate::types::Stream;

/// The default has always passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

/// Something to wait for, with the pool unlocked, before trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// `None` asks for a device synchronise.
    pub event: Option<Event>,
    pub(super) proves: Generation,
}

const MOST_IN_FLIGHT: usize = 256;

pub struct Fences {
    current: Generation,
    passed: Generation,
    /// Oldest first, which is the order in which they pass.
    in_flight: VecDeque<(Generation, Event)>,
    frees_since_fence: u64,
    /// How many more fences to record unasked.
    appetite: u64,
    batch: u64,
}

impl Default for Fences {
    fn default() -> Self {
        Self {
            current: Generation(1),
            passed: Generation::default(),
            in_flight: VecDeque::new(),
            frees_since_fence: 0,
            appetite: 0,
            batch: knob!("BATCH", 32),
        }
    }
}

impl Fences {
    #[inline]
    pub fn stamp_free(&mut self) -> Generation {
        self.frees_since_fence += 1;
        self.current
    }

    #[inline]
    pub fn passed(&self) -> Generation {
        self.passed
    }

    /// Notes that a fence would have helped, and so probably will again soon.
    pub fn wish(&mut self) {
        self.appetite = knob!("APPETITE", 256);
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.appetite > 0 && self.frees_since_fence >= self.batch
    }

    /// Records a fence if there is a free that none covers. A refusal only leaves those frees unproven.
    pub fn record(&mut self, driver: &mut impl Driver, requester: Stream) {
        if self.frees_since_fence == 0 {
            return;
        }
        self.appetite = self.appetite.saturating_sub(1);
        if self.in_flight.len() >= MOST_IN_FLIGHT {
            self.poll(driver);
        }
        if self.in_flight.len() < MOST_IN_FLIGHT
            && let Ok(event) = driver.fence(requester)
        {
            let generation = self.end_generation();
            self.in_flight.push_back((generation, event));
        }
    }

    /// Returns whether any fence has newly passed.
    pub fn poll(&mut self, driver: &mut impl Driver) -> bool {
        let before = self.passed;
        while let Some(&(generation, event)) = self.in_flight.front()
            && (generation <= self.passed || driver.has_passed(event) == Ok(true))
        {
            self.passed = self.passed.max(generation);
            self.in_flight.pop_front();
            driver.recycle(event);
        }
        self.passed > before
    }

    /// The wait that proves every free so far, unless they are all proven.
    pub fn wait_for_all(&mut self, driver: &mut impl Driver, requester: Stream) -> Option<Wait> {
        self.record(driver, requester);
        if self.frees_since_fence == 0 && self.passed.0 + 1 == self.current.0 {
            return None;
        }
        Some(match self.in_flight.back() {
            Some(&(proves, event)) if self.frees_since_fence == 0 && proves.0 + 1 == self.current.0 => {
                Wait { event: Some(event), proves }
            }
            _ => Wait { event: None, proves: self.end_generation() },
        })
    }

    pub fn waited(&mut self, wait: Wait) {
        self.passed = self.passed.max(wait.proves);
    }

    fn end_generation(&mut self) -> Generation {
        let ended = self.current;
        self.current.0 += 1;
        self.frees_since_fence = 0;
        ended
    }
}
