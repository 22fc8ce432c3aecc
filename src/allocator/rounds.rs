//! Cuts the job's work into rounds, and keeps the journal of those that could set a peak.
//!
//! A *round* runs from a top-level call of a model to the next: one batch's forward, backward and step.
//! A *kind* of round is the model and the site of that call, so training and validation are two.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hashbrown::HashMap;
use serde::Serialize;

use super::accounts;
use crate::process::fork::ForkLock;
use crate::sites;
use crate::trace::journal::{self, Making, Page, Shape};
use crate::types::{Address, Device, Memory, SiteId, Tally};

/// A round is written down if its input, or what it starts with, is this much above all of its kind.
const NOTABLY_MORE: f64 = 1.03;
const MOST_KINDS: usize = 64;
/// The kinds with the highest peaks keep their journals.
const KEPT_KINDS: usize = 4;
const MOST_OBJECTS: usize = 1024;
/// A job may make new modules, or ever larger inputs, for ever. Each kind of attention is earned back slowly.
const CREDIT: u32 = 64 * PRICE;
const PRICE: u32 = 256;

/// The tensors that a model is called with.
#[derive(Debug, Default)]
pub struct Inputs {
    /// Of the first.
    pub shape: Option<Shape>,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
struct Kind(usize, SiteId);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Round {
    /// Its model is 0 where only the optimizer is heard, as in a compiled function.
    kind: Kind,
    /// Both from 1.
    number: u64,
    step: u64,
    input: Option<Shape>,
    /// The largest input of this kind before it.
    earlier: Option<Shape>,
    has_graph: bool,
    has_backward: bool,
    has_stepped: bool,
    has_failed: bool,
    /// Autograd's count of nodes at its start.
    #[serde(skip)]
    nodes: u64,
    /// Each call in it, with the live bytes when it was last made.
    #[serde(skip)]
    calls: Vec<(Kind, u64)>,
}

impl Round {
    fn elements(&self) -> u64 {
        self.input.map_or(0, |shape| shape.elements())
    }

    /// A model may be called many times for one backward pass, as a recurrent cell is.
    fn goes_on_with(&self, call: Kind, live: u64) -> bool {
        let is_repeated = |&(earlier, then): &(Kind, u64)| match self.has_graph {
            true => earlier == call && live <= then,
            false => earlier.0 == call.0,
        };
        let is_over = self.kind.0 == 0 || self.has_backward || self.has_stepped || self.has_failed;
        !is_over && !self.calls.iter().any(is_repeated)
    }
}

#[derive(Default)]
struct Seen {
    rounds: u64,
    input: Option<Shape>,
    /// The most among those that were written down.
    written_elements: u64,
    written_live: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Written {
    round: Round,
    page: Arc<Page>,
}

/// A memory at the moment that it refused a request.
#[derive(Debug, Serialize)]
pub struct Failure {
    round: Option<Round>,
    page: Option<Page>,
    sites: Vec<(SiteId, u64, u64)>,
    request: (SiteId, u64, Making),
}

#[derive(Default)]
struct Followed {
    high: u64,
    told_high: u64,
    peak_round: Option<Round>,
    written: Vec<Written>,
}

#[derive(Default)]
struct Rounds {
    /// Modules and optimizers that the analysis was told of, with whether each is a model.
    objects: HashMap<usize, bool>,
    spent_on_objects: u32,
    spent_on_journals: u32,
    current: Option<Round>,
    is_written: bool,
    count: u64,
    steps: u64,
    kinds: HashMap<Kind, Seen>,
    memories: BTreeMap<Memory, Followed>,
}

static ROUNDS: ForkLock<Rounds> = ForkLock::new();
static IS_ON: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn are_followed() -> bool {
    IS_ON.load(Relaxed)
}

/// Starts afresh, or stops.
pub fn follow(is_on: bool) {
    if IS_ON.swap(is_on, Relaxed) {
        journal::end();
        *ROUNDS.lock() = Rounds::default();
    }
}

fn afford(spent: &mut u32) -> bool {
    let can = *spent + PRICE <= CREDIT;
    *spent += if can { PRICE } else { 0 };
    can
}

/// Whether the analysis should be shown this module or optimizer, which is said once.
pub fn is_stranger(object: usize) -> bool {
    let rounds = &mut *ROUNDS.lock();
    rounds.spent_on_objects = rounds.spent_on_objects.saturating_sub(1);
    if rounds.objects.contains_key(&object) || !afford(&mut rounds.spent_on_objects) {
        return false;
    }
    if rounds.objects.len() >= MOST_OBJECTS {
        rounds.objects.retain(|_, is_model| *is_model);
    }
    rounds.objects.insert(object, false);
    true
}

/// Only the calls of models begin rounds, and not those of losses, metrics or transforms.
pub fn add_model(module: usize) {
    ROUNDS.lock().objects.insert(module, true);
}

/// Has every object that is not among these shown again, since another may now be at its address.
pub fn keep_objects(alive: &[usize]) {
    ROUNDS.lock().objects.retain(|object, _| alive.contains(object));
}

pub fn is_model(module: usize) -> bool {
    ROUNDS.lock().objects.get(&module) == Some(&true)
}

/// The GPUs in use, or else the host, each with its live bytes and the most that it has had.
fn levels() -> Vec<(Memory, u64, u64)> {
    let known: Option<Vec<_>> = {
        let rounds = ROUNDS.lock();
        (rounds.count > 8 && !rounds.count.is_multiple_of(64))
            .then(|| rounds.memories.keys().copied().collect())
    };
    let level = |memory| {
        let ledger = &accounts::lock_at_once(memory).ledger;
        ledger.is_used().then(|| (memory, ledger.live(), ledger.highest()))
    };
    let memories = known.unwrap_or_else(|| Device::all().map(Memory::Cuda).collect());
    let found: Vec<_> = memories.into_iter().filter_map(level).collect();
    if found.is_empty() { level(Memory::Host).into_iter().collect() } else { found }
}

/// Notes a model's top-level call, when autograd has made `nodes`. Returns whether there is a new high to tell.
pub fn called(model: usize, nodes: u64, inputs: impl FnOnce() -> Inputs) -> bool {
    let (call, levels) = (Kind(model, sites::current()), levels());
    let live = levels.iter().map(|&(_, live, _)| live).sum();
    if let Some(round) = &mut ROUNDS.lock().current {
        round.has_graph |= nodes > round.nodes;
        if round.goes_on_with(call, live) && round.calls.len() < MOST_OBJECTS {
            round.calls.retain(|&(earlier, _)| earlier != call);
            round.calls.push((call, live));
            return false;
        }
    }
    begin(call, nodes, &inputs(), &levels)
}

pub fn backward_began() {
    if are_followed() {
        journal::backward_began();
        if let Some(round) = &mut ROUNDS.lock().current {
            (round.has_graph, round.has_backward, round.has_failed) = (true, true, false);
        }
    }
}

/// Notes an optimizer's step. Returns whether there is a new high to tell.
pub fn stepped(nodes: u64) -> bool {
    journal::stepped();
    let no_call_was_heard = {
        let rounds = &mut *ROUNDS.lock();
        rounds.steps += 1;
        rounds.current.as_mut().is_none_or(|round| {
            round.has_failed = false;
            std::mem::replace(&mut round.has_stepped, true) || round.kind.0 == 0
        })
    };
    no_call_was_heard && begin(Kind::default(), nodes, &Inputs::default(), &levels())
}

fn begin(kind: Kind, nodes: u64, inputs: &Inputs, levels: &[(Memory, u64, u64)]) -> bool {
    let live = levels.iter().map(|&(_, live, _)| live).sum();
    let was_written = ROUNDS.lock().is_written;
    let pages = if was_written { journal::end() } else { BTreeMap::new() };
    let (is_news, is_written) = {
        let rounds = &mut *ROUNDS.lock();
        (rounds.end(levels, pages), rounds.open(kind, nodes, inputs.shape, live))
    };
    for &(memory, ..) in levels.iter().filter(|_| is_written) {
        let blocks: Vec<_> = {
            let account = accounts::lock_at_once(memory);
            if account.is_placer_away() {
                continue;
            }
            let blocks = account.live_blocks().take(journal::MOST_BLOCKS);
            blocks.map(|block| (block.address, block.bytes, block.birth.site)).collect()
        };
        if blocks.len() < journal::MOST_BLOCKS {
            journal::begin(memory, &blocks, &inputs.addresses);
        }
    }
    is_news
}

/// Telling the analysis holds the job up for milliseconds, which a small one with a leak would feel at each step.
fn is_new_high(high: u64, told: u64) -> bool {
    const SMALL_RISE: u64 = 2 << 20;
    high > told + (told / 100).max(SMALL_RISE.min(told / 4))
}

impl Rounds {
    fn end(&mut self, levels: &[(Memory, u64, u64)], mut pages: BTreeMap<Memory, Page>) -> bool {
        let (round, mut is_news) = (self.current.take(), false);
        self.memories.retain(|memory, _| levels.iter().any(|(each, ..)| each == memory));
        for &(memory, _, high) in levels {
            let followed = self.memories.entry(memory).or_default();
            if high > followed.high {
                (followed.high, followed.peak_round) = (high, round.clone());
            }
            if round.is_some() && is_new_high(high, followed.told_high) {
                (followed.told_high, is_news) = (high, true);
            }
            if let Some((round, page)) = round.as_ref().zip(pages.remove(&memory))
                && !round.has_failed
                && (round.kind.0 != 0 || round.has_backward)
            {
                followed.keep(Written { round: round.clone(), page: Arc::new(page) });
            }
        }
        // A job that catches the error tries again with less, which is then worth writing down.
        if let Some(seen) =
            round.filter(|round| round.has_failed).and_then(|round| self.kinds.get_mut(&round.kind))
        {
            *seen = Seen::default();
        }
        is_news
    }

    /// Returns whether the round is to be written down.
    fn open(&mut self, kind: Kind, nodes: u64, input: Option<Shape>, live: u64) -> bool {
        if self.kinds.len() >= MOST_KINDS && !self.kinds.contains_key(&kind) {
            self.kinds.clear();
        }
        self.count += 1;
        let seen = self.kinds.entry(kind).or_default();
        let (number, step, earlier, calls) = (self.count, self.steps + 1, seen.input, vec![(kind, live)]);
        let round = Round { kind, number, step, input, earlier, nodes, calls, ..Round::default() };
        let exceeds = |now: u64, before: u64| now as f64 > NOTABLY_MORE * before as f64;
        let is_larger = exceeds(round.elements(), seen.written_elements);
        seen.rounds += 1;
        self.spent_on_journals = self.spent_on_journals.saturating_sub(1);
        // A leak must not use up what a much larger input needs.
        self.is_written = round.elements() > 2 * seen.written_elements.max(1) && seen.rounds > 2
            || (seen.rounds <= 2 || is_larger || exceeds(live, seen.written_live))
                && afford(&mut self.spent_on_journals);
        if self.is_written {
            seen.written_elements = seen.written_elements.max(round.elements());
            seen.written_live = seen.written_live.max(live);
        }
        if earlier.is_none_or(|earlier| round.elements() > earlier.elements()) {
            seen.input = input;
        }
        self.current = Some(round);
        self.is_written
    }
}

impl Followed {
    /// Of each kind it keeps the rounds with the highest peak, the most at the start, and the largest input.
    fn keep(&mut self, new: Written) {
        let kind = new.round.kind;
        self.written.push(new);
        type Measure = fn(&Written) -> (u64, u64);
        let measures: [Measure; 3] = [
            |each| (each.page.peak, 0),
            |each| (each.page.opening, 0),
            |each| (each.round.elements(), each.page.opening),
        ];
        let of_kind = || self.written.iter().filter(|each| each.round.kind == kind);
        let best =
            measures.map(|measure| of_kind().max_by_key(|each| measure(each)).map(|each| each.round.number));
        self.written.retain(|each| each.round.kind != kind || best.contains(&Some(each.round.number)));

        self.written.sort_by_key(|each| std::cmp::Reverse(each.page.peak));
        let mut kinds = Vec::new();
        self.written.retain(|each| {
            if !kinds.contains(&each.round.kind) && kinds.len() < KEPT_KINDS {
                kinds.push(each.round.kind);
            }
            kinds.contains(&each.round.kind)
        });
        self.written.sort_by_key(|each| each.round.number);
    }
}

fn rows(sites: impl IntoIterator<Item = (SiteId, Tally)>) -> Vec<(SiteId, u64, u64)> {
    let held = sites.into_iter().filter(|(_, tally)| tally.count > 0);
    held.map(|(site, tally)| (site, tally.bytes, tally.count)).collect()
}

fn live_sites(memory: Memory) -> Vec<(SiteId, u64, u64)> {
    let statement = accounts::lock_at_once(memory).ledger.statement();
    rows(statement.sites.into_iter().map(|(site, figures)| (site, figures.live)))
}

/// Call it on the thread that is refused, whose autograd has made `nodes`.
pub fn refused(memory: Memory, requested: u64, nodes: u64) -> Option<Failure> {
    if !are_followed() {
        return None;
    }
    let round = ROUNDS.lock().current.as_mut().map(|round| {
        round.has_graph |= nodes > round.nodes;
        round.has_failed = true;
        round.clone()
    });
    let request = (sites::current(), requested, Making::now());
    Some(Failure { round, page: journal::so_far(memory), sites: live_sites(memory), request })
}

/// The most that a memory has had, and the round in which it did.
#[derive(Debug, Serialize)]
pub struct High {
    bytes: u64,
    reserved: u64,
    /// The part of it that leaks have had on the host.
    spilled: u64,
    round: Option<Round>,
}

pub fn highs() -> BTreeMap<Memory, High> {
    let high = |(memory, _, bytes)| {
        let account = accounts::lock_at_once(memory);
        let (reserved, spilled) =
            (account.reserved(), account.spilling.as_ref().map_or(0, |spilling| spilling.most_leaked));
        drop(account);
        let rounds = ROUNDS.lock();
        let earlier = rounds.memories.get(&memory).filter(|followed| followed.high >= bytes);
        let round = earlier.map_or(&rounds.current, |followed| &followed.peak_round).clone();
        (memory, High { bytes, reserved, spilled, round })
    };
    levels().into_iter().map(high).collect()
}

/// All that the anatomy of a memory is worked out from.
#[derive(Debug, Serialize)]
pub struct Evidence {
    /// Site, bytes and blocks.
    at_peak: Vec<(SiteId, u64, u64)>,
    live: Vec<(SiteId, u64, u64)>,
    /// The last may be the round that is under way.
    written: Vec<Written>,
}

/// `nodes` is autograd's count on the job's thread.
pub fn evidence(memory: Memory, nodes: u64) -> Evidence {
    let at_peak = rows(accounts::lock_at_once(memory).ledger.at_highest());
    let page = journal::so_far(memory);
    let rounds = ROUNDS.lock();
    let followed = rounds.memories.get(&memory).into_iter();
    let mut written: Vec<_> = followed.flat_map(|followed| followed.written.clone()).collect();
    if let Some((mut round, page)) = rounds.current.clone().zip(page) {
        round.has_graph |= nodes > round.nodes;
        written.push(Written { round, page: Arc::new(page) });
    }
    drop(rounds);
    Evidence { at_peak, live: live_sites(memory), written }
}

/// The memory, site and size of the live block that begins at each address, if one does.
pub fn blocks_at(addresses: &[u64]) -> Vec<Option<(Memory, SiteId, u64)>> {
    let memories = levels();
    let find = |&address: &u64| {
        memories.iter().find_map(|&(memory, ..)| {
            let block = accounts::lock(memory).block_at(Address(address))?;
            Some((memory, block.birth.site, block.bytes))
        })
    };
    addresses.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use super::is_new_high;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_small_jobs_leak_is_no_news_at_each_step_and_a_large_jobs_hundredth_is() {
        assert!(is_new_high(1, 0));
        assert!(is_new_high(4096, 2048));
        assert!(!is_new_high(8 * MIB + MIB / 4, 8 * MIB));
        assert!(is_new_high(103 * MIB, 100 * MIB));
        assert!(!is_new_high(10_050 * MIB, 10_000 * MIB));
        assert!(is_new_high(10_101 * MIB, 10_000 * MIB));
    }
}
