//! The slow path: choosing an address when the best fit is not backed.

use super::arenas::{ArenaId, Class};
use super::pages::SMALL_PAGE;
use super::ranges::Range;
use super::spans::SpanId;
use super::table::Need;
use super::{Pool, Refusal, knob};
use crate::driver::{Driver, DriverError};
use crate::types::{GIB, MIB, Stream};

/// A place in a hole where a block could go now, and what that would take.
#[derive(Clone, Copy, Debug)]
struct Spot {
    hole: SpanId,
    start: u64,
    /// Bytes of pages that would have to be mapped.
    to_map: u64,
    /// Bytes of pages that would become busy.
    to_occupy: u64,
}

impl<D: Driver, T: Copy> Pool<D, T> {
    #[inline(never)]
    pub(super) fn place_slowly(&mut self, arena: ArenaId, size: u64) -> Result<SpanId, Refusal> {
        let stream = self.arenas.all[arena].stream;
        let mut spot = self.choose(arena, size);
        if spot.is_none_or(|spot| spot.to_map > 0) {
            if self.table.pages.busy_bytes() < self.table.pages.reserved_bytes() || !self.pending.is_empty() {
                self.fences.wish();
                if !self.is_capturing && knob!("NOW", 1) == 1 {
                    self.fences.record(&mut self.driver, stream);
                }
            }
            if self.poll() {
                spot = self.choose(arena, size);
            }
        }
        let placed =
            spot.map_or_else(|| self.add_range(arena, size), Ok).and_then(|spot| self.occupy(spot, size));
        match placed {
            Err(Refusal::Full) => {
                let spot = self.thriftiest(stream, size).ok_or(Refusal::Full)?;
                self.occupy(spot, size)
            }
            placed => placed,
        }
    }

    fn occupy(&mut self, spot: Spot, size: u64) -> Result<SpanId, Refusal> {
        let range = self.spans[spot.hole].range;
        let arena = self.table.ranges[range].arena;
        let extent = self.table.extent(range, spot.start, size);
        self.back_and_enter(&extent, self.arenas.all[arena].stream)?;
        Ok(self.spans.carve(&mut self.arenas.all[arena].holes, spot.hole, spot.start, size))
    }

    /// Of the first few holes that can be used now, the one that needs the least mapping.
    fn choose(&self, arena: ArenaId, size: u64) -> Option<Spot> {
        let arena = &self.arenas.all[arena];
        let spots = arena
            .holes
            .fitting(&self.spans, size)
            .filter_map(|hole| self.first_spot(hole, size, arena.stream));
        let mut best: Option<Spot> = None;
        for spot in spots.take(knob!("CANDIDATES", 8) as usize) {
            if spot.to_map == 0 {
                return Some(spot);
            }
            if best.is_none_or(|best| knob!("CHEAPEST", 0) == 1 && spot.to_map < best.to_map) {
                best = Some(spot);
            }
        }
        best
    }

    /// The last resort on a full device: the place, in any of the stream's holes, that takes the fewest pages.
    fn thriftiest(&mut self, stream: Stream, size: u64) -> Option<Spot> {
        let arenas = self.arenas.of(stream);
        let holes = arenas.iter().flat_map(|&arena| self.arenas.all[arena].holes.fitting(&self.spans, size));
        let spots = holes.flat_map(|hole| {
            let ends = [self.spans[hole].start, self.spans[hole].end() - size];
            ends.map(|start| self.survey(hole, start, size, stream).ok())
        });
        spots.flatten().min_by_key(|spot| (spot.to_occupy, spot.to_map))
    }

    /// The lowest place in a hole that needs no waiting.
    fn first_spot(&self, hole: SpanId, size: u64, stream: Stream) -> Option<Spot> {
        let mut start = self.spans[hole].start;
        while start + size <= self.spans[hole].end() {
            match self.survey(hole, start, size, stream) {
                Ok(spot) => return Some(spot),
                Err(past_obstacle) => start = past_obstacle,
            }
        }
        None
    }

    /// Prices a place, or gives the address after a slot in it that cannot be used yet.
    fn survey(&self, hole: SpanId, start: u64, size: u64, stream: Stream) -> Result<Spot, u64> {
        let extent = self.table.extent(self.spans[hole].range, start, size);
        let range = &self.table.ranges[extent.range];
        let mut spot = Spot { hole, start, to_map: 0, to_occupy: 0 };
        for index in extent.slots.clone() {
            match self.table.need(&extent, index, stream, self.fences.passed()) {
                Need::Nothing => continue,
                Need::Claim => {}
                Need::Remap if self.is_capturing => return Err(range.address_of(index + 1).0),
                Need::Fence => return Err(range.address_of(index + 1).0),
                Need::Map | Need::Remap => spot.to_map += range.page_size(),
            }
            spot.to_occupy += range.page_size();
        }
        Ok(spot)
    }

    /// Reserves more addresses, and gives the place at their start.
    fn add_range(&mut self, arena: ArenaId, size: u64) -> Result<Spot, Refusal> {
        let (page, generous) = self.range_shape(self.arenas.all[arena].class, size);
        let needed = size.next_multiple_of(page);
        let mut length = generous.next_multiple_of(page).max(needed);
        let base = loop {
            match self.driver.reserve(length) {
                Err(DriverError::OutOfMemory) if length > needed => length = needed,
                Err(DriverError::OutOfMemory) => return Err(Refusal::OutOfAddresses),
                reserved => break reserved?,
            }
        };
        let range = Range {
            base: base.0,
            size: length,
            page_shift: page.ilog2(),
            arena,
            first_span: None,
            slots: Vec::new(),
        };
        let range = self.table.ranges.insert(range);
        let hole = self.spans.add_range(&mut self.arenas.all[arena].holes, range, base.0, length);
        self.table.ranges[range].first_span = Some(hole);
        Ok(Spot { hole, start: base.0, to_map: needed, to_occupy: needed })
    }

    /// The page size and length of a new range.
    fn range_shape(&self, class: Class, size: u64) -> (u64, u64) {
        let smallest = self.driver.granularity().max(SMALL_PAGE);
        let page_for = |bytes: u64| {
            (1 << bytes.max(1).ilog2()).clamp(smallest, smallest.max(knob!("MAXPAGE", 32) * MIB))
        };
        if class == Class::Small {
            return (smallest, 4 * GIB);
        }
        let largest = page_for(self.config.limit / 512);
        let ladder = knob!("LADDER", 0);
        if ladder > 0 {
            let page =
                page_for((self.table.pages.reserved_bytes() + size) / ladder).max(knob!("MINPAGE", 2) * MIB);
            if page < largest {
                return (page, page * knob!("STEP", 64));
            }
        }
        (largest, self.config.limit.min(128 * GIB))
    }
}
