//! Which page is mapped at which slot, and which slot has it now. Every mapping call is made here.

use std::ops;

use super::fences::Generation;
use super::pages::{PageId, Pages};
use super::ranges::{Range, RangeId, Slot, SlotId};
use super::slab::Slab;
use crate::driver::{Driver, Result};
use crate::types::Stream;

/// The slots that one block touches.
#[derive(Clone, Debug)]
pub struct Extent {
    pub range: RangeId,
    pub slots: ops::Range<usize>,
}

impl Extent {
    pub fn slot(&self, index: usize) -> SlotId {
        SlotId { range: self.range, index: index as u32 }
    }
}

/// What it would take for a new block to use a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Its page is already busy for a neighbour.
    Nothing,
    /// Its page is idle and may be taken.
    Claim,
    Map,
    /// Its page is needed elsewhere, so another must take its place.
    Remap,
    /// As `Remap`, but kernels may still be using the present mapping.
    Fence,
}

#[derive(Default)]
pub struct PageTable {
    pub ranges: Slab<Range>,
    pub pages: Pages,
}

impl PageTable {
    #[inline(always)]
    pub fn extent(&self, range: RangeId, start: u64, size: u64) -> Extent {
        Extent { range, slots: self.ranges[range].slots_under(start, size) }
    }

    pub fn slot(&self, id: SlotId) -> &Slot {
        &self.ranges[id.range].slots[id.index as usize]
    }

    fn slot_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.ranges[id.range].slots[id.index as usize]
    }

    /// What slot `index` of `extent` needs, if the slots before it are served first.
    #[inline(always)]
    pub fn need(&self, extent: &Extent, index: usize, stream: Stream, passed: Generation) -> Need {
        let Some(slot @ &Slot { page: Some(page), .. }) = self.ranges[extent.range].slots.get(index) else {
            return Need::Map;
        };
        if slot.blocks > 0 {
            return Need::Nothing;
        }
        let page = &self.pages[page];
        let is_earlier = |alias: &SlotId| {
            alias.range == extent.range && (extent.slots.start..index).contains(&(alias.index as usize))
        };
        if slot.accessible
            && page.is_available(stream, passed)
            && (index == extent.slots.start || !page.aliases.iter().any(is_earlier))
        {
            Need::Claim
        } else if slot.freed_in <= passed {
            Need::Remap
        } else {
            Need::Fence
        }
    }

    /// Whether a block can go here with no driver call.
    #[inline(always)]
    pub fn is_ready(&self, extent: &Extent, stream: Stream, passed: Generation) -> bool {
        // `Iterator::all` is not inlined here, which costs a twentieth of an allocation.
        for index in extent.slots.clone() {
            if !matches!(self.need(extent, index, stream, passed), Need::Nothing | Need::Claim) {
                return false;
            }
        }
        true
    }

    /// Puts a block in slots that each need nothing, or only a claim.
    #[inline(always)]
    pub fn enter(&mut self, extent: &Extent, stream: Stream) {
        for slot in &mut self.ranges[extent.range].slots[extent.slots.clone()] {
            if slot.blocks == 0 {
                self.pages.make_busy(slot.page.expect("an entered slot is mapped"), stream);
            }
            slot.blocks += 1;
        }
    }

    #[inline(always)]
    pub fn leave(&mut self, extent: &Extent, freed_in: Generation) {
        for slot in &mut self.ranges[extent.range].slots[extent.slots.clone()] {
            // A pending block leaves late, with a stamp that may be older than its neighbours'.
            slot.freed_in = slot.freed_in.max(freed_in);
            slot.blocks -= 1;
            if slot.blocks == 0 {
                self.pages.make_idle(slot.page.expect("an entered slot is mapped"), slot.freed_in);
            }
        }
    }

    /// Makes the slots of `extent` exist.
    pub fn reach(&mut self, extent: &Extent) {
        let slots = &mut self.ranges[extent.range].slots;
        slots.resize(slots.len().max(extent.slots.end), Slot::default());
    }

    pub fn map(&mut self, driver: &mut impl Driver, id: SlotId, page: PageId) -> Result<()> {
        let range = &self.ranges[id.range];
        driver.map(range.address_of(id.index as usize), range.page_size(), self.pages[page].handle)?;
        self.pages[page].aliases.push(id);
        let slot = self.slot_mut(id);
        slot.page = Some(page);
        slot.times_mapped = slot.times_mapped.saturating_add(1);
        Ok(())
    }

    /// Grants access to adjacent mapped slots, in one call.
    pub fn open(&mut self, driver: &mut impl Driver, extent: &Extent) -> Result<()> {
        let range = &mut self.ranges[extent.range];
        driver.grant_access(
            range.address_of(extent.slots.start),
            extent.slots.len() as u64 * range.page_size(),
        )?;
        range.slots[extent.slots.clone()].iter_mut().for_each(|slot| slot.accessible = true);
        Ok(())
    }

    /// The safety rule for addresses: no block is in the slot, and no kernel can still be using it.
    pub fn can_unmap(&self, id: SlotId, passed: Generation) -> bool {
        let slot = self.slot(id);
        slot.blocks == 0 && slot.freed_in <= passed
    }

    /// Leaves a slot with no page.
    pub fn unmap(&mut self, driver: &mut impl Driver, id: SlotId, passed: Generation) -> Result<()> {
        let Some(page) = self.slot(id).page else { return Ok(()) };
        assert!(self.can_unmap(id, passed), "unmapping an address that may be in use");
        let range = &self.ranges[id.range];
        driver.unmap(range.address_of(id.index as usize), range.page_size())?;
        self.pages[page].aliases.retain(|alias| *alias != id);
        let slot = self.slot_mut(id);
        (slot.page, slot.accessible) = (None, false);
        Ok(())
    }

    /// Gives an idle page, whose last free has passed, back to the driver.
    pub fn release(&mut self, driver: &mut impl Driver, page: PageId, passed: Generation) -> Result<()> {
        while let Some(&alias) = self.pages[page].aliases.last() {
            self.unmap(driver, alias, passed)?;
        }
        driver.release(self.pages[page].handle)?;
        self.pages.remove(page);
        Ok(())
    }

    pub fn check_invariants(&self) {
        self.pages.check_invariants();
        let mut mappings = 0;
        for page_id in self.pages.ids() {
            let page = &self.pages[page_id];
            let in_use = page.aliases.iter().filter(|&&alias| self.slot(alias).blocks > 0).count();
            assert_eq!(in_use, usize::from(page.is_busy), "a page is busy through exactly one alias");
            for &alias in &page.aliases {
                assert_eq!(self.slot(alias).page, Some(page_id));
                assert_eq!(self.ranges[alias.range].page_shift, page.shift);
            }
            mappings += page.aliases.len();
        }
        let ranges = self.ranges.ids();
        let slots = || ranges.iter().flat_map(|&range| &self.ranges[range].slots);
        assert_eq!(slots().filter(|slot| slot.page.is_some()).count(), mappings);
        assert!(slots().all(|slot| slot.blocks == 0 || slot.accessible));
        assert!(slots().all(|slot| slot.page.is_some() || !slot.accessible));
    }
}
