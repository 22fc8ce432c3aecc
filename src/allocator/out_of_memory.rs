//! Explains an out-of-memory error, on a thread that may not take the GIL.

use serde::Deserialize;
use serde_json::{Value, json};

use super::steps::{self, Steps};
use super::{epochs, usage};
use crate::driver::cuda::Context;
use crate::fork::ForkLock;
use crate::report::text::{Amount, place, place_and_source, printable};
use crate::report::{self, LineUsage, Usage};
use crate::sites::{self, Origin, Site};
use crate::types::{Device, GIB, Memory};

/// A cause is blamed when it holds this share of the live bytes, or as much as was asked for.
const BLAMED_PERCENT: u64 = 10;
const SHOWN_LINES: usize = 5;
/// What this process may hold on a device outside any allocator: its context and its libraries' code.
const OWN_OVERHEAD: u64 = 3 * GIB / 2;

/// What the Python package knew at the last epoch.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Notes {
    /// As in a record, with an optional `text`. None where no Python package reports.
    pub findings: Option<Vec<Value>>,
    pub steps: Option<u64>,
}

static NOTES: ForkLock<Notes> = ForkLock::new();

pub fn publish(notes: Notes) {
    *NOTES.lock() = notes;
}

/// Appends the `oom` record, and returns the lines that follow PyTorch's first sentence.
pub fn out_of_memory(device: Device, requested: u64) -> String {
    let memory = Memory::Cuda(device);
    let site = sites::describe(sites::current());
    let epoch = epochs::open();
    let (notes, steps) = (NOTES.lock().clone(), steps::of(device));
    let findings =
        notes.findings.unwrap_or_else(|| epoch.findings().iter().map(|found| json!(found)).collect());
    let nothing = Usage::new(0, 0, &[], &[]);
    let usage = epoch.usage.get(&memory).unwrap_or(&nothing);
    let is_first_step = steps.count() <= 1 && epoch.index.0 == 0 && notes.steps.unwrap_or(0) == 0;
    let cause =
        Cause::find(device, usage, requested, &findings, steps).unwrap_or(Cause::TooLarge { is_first_step });
    let largest: Vec<_> = usage.lines.iter().filter(|row| row.live > 0).take(SHOWN_LINES).collect();

    let mut lines = Vec::from_iter(whereabouts(&site, steps));
    lines.push(cause.verdict(usage.live));
    lines.extend(largest.iter().map(|row| describe(row)));
    lines.push(cause.advice());
    let text = lines.join("\n");

    let as_site = |row: &&LineUsage| {
        let frame = row.line.frame.as_ref()?;
        let (file, line, function, origin) = (&frame.file, frame.line, &frame.function, row.line.origin);
        Some(json!({
            "file": file, "line": line, "function": function, "origin": origin,
            "bytes": row.live, "blocks": row.blocks,
        }))
    };
    report::file::append(&json!({
        "kind": "oom", "epoch": epoch.index, "memory": memory, "requested": requested, "cause": cause.name(),
        "usage": {memory.to_string(): {"live": usage.live, "peak": usage.peak, "reserved": usage.reserved}},
        "at": site.line.frame, "sites": largest.iter().filter_map(as_site).collect::<Vec<_>>(),
        "findings": findings, "text": text,
    }));
    text
}

enum Cause<'a> {
    Finding(&'a Value),
    /// No epoch has shown it yet, but step after step leaves more behind.
    Rising {
        bytes: u64,
        steps: u64,
    },
    /// Other processes hold this much of the device.
    Crowded(u64),
    /// PyTorch's own allocator holds this much that is free, in pieces.
    Fragmented(u64),
    TooLarge {
        is_first_step: bool,
    },
}

impl<'a> Cause<'a> {
    fn find(
        device: Device,
        usage: &Usage,
        requested: u64,
        findings: &'a [Value],
        steps: Steps,
    ) -> Option<Self> {
        let (memory, live) = (Memory::Cuda(device), usage.live);
        let matters = |bytes: u64| bytes > 0 && (bytes >= requested || bytes * 100 >= live * BLAMED_PERCENT);
        let here = findings.iter().filter(|finding| finding["memory"] == memory.to_string());
        if let Some(finding) =
            here.max_by_key(|finding| bytes_of(finding)).filter(|&most| matters(bytes_of(most)))
        {
            return Some(Self::Finding(finding));
        }
        if let Some((bytes, steps)) = steps.steady_gain().filter(|&(bytes, _)| matters(bytes)) {
            return Some(Self::Rising { bytes, steps });
        }
        // A card with room for the request was not what refused it: the memory fraction was.
        let card = Context::of(device)
            .and_then(Context::memory)
            .ok()
            .filter(|card| card.free < requested + GIB / 16);
        let others = card.map_or(0, |card| (card.total - card.free).saturating_sub(usage.reserved));
        if others > OWN_OVERHEAD + requested && matters_to_card(others, usage.reserved) {
            return Some(Self::Crowded(others));
        }
        let holes = usage::totals(device).foreign_reserved.saturating_sub(live);
        (holes > requested && matters_to_card(holes, live)).then_some(Self::Fragmented(holes))
    }

    fn name(&self) -> &str {
        match self {
            Self::Finding(finding) => finding["verdict"].as_str().unwrap_or_default(),
            Self::Rising { .. } => "rising",
            Self::Crowded(_) => "other_process",
            Self::Fragmented(_) => "fragmented",
            Self::TooLarge { .. } => "too_large",
        }
    }

    fn verdict(&self, live: u64) -> String {
        let share = |bytes: u64| (bytes * 100 / live.max(1)).min(100);
        match *self {
            Self::Finding(finding) => {
                let holder = finding["holder"].as_str().map(|holder| format!(" by {}", printable(holder)));
                let (name, share) = (self.name().to_uppercase(), share(bytes_of(finding)));
                let mut text =
                    format!("{name}: {share}% of the live bytes are held{}.", holder.unwrap_or_default());
                if let Some(details) = finding["text"].as_str() {
                    text += &format!("\n{}\nLargest now:", details.trim_end());
                }
                text
            }
            Self::Rising { bytes, steps } => format!(
                "PROBABLY A LEAK: {}% of the live bytes piled up over the last {steps} steps, {} a step.",
                share(bytes),
                Amount(bytes / steps)
            ),
            Self::Crowded(bytes) => {
                format!(
                    "ANOTHER PROCESS: about {} of the card is not this job's, which has {}.",
                    Amount(bytes),
                    Amount(live)
                )
            }
            Self::Fragmented(bytes) => {
                format!(
                    "FRAGMENTED: PyTorch's allocator holds {} that is free, in pieces too small.",
                    Amount(bytes)
                )
            }
            Self::TooLarge { is_first_step: true } => {
                "NOT A LEAK: nothing is left from earlier steps. One step needs more than there is.".into()
            }
            Self::TooLarge { is_first_step: false } => {
                "NO LEAK FOUND: earlier steps fitted, and this one needs more than there is.".into()
            }
        }
    }

    fn advice(&self) -> String {
        let remedy = match self.name() {
            "too_large" => "Use a smaller batch, or activation checkpointing.",
            "other_process" => "See nvidia-smi for what else runs on this card.",
            "fragmented" => "Let caulk place the blocks, with CAULK=1.",
            "garbage" => "Break the cycle, or call gc.collect().",
            "filling" => "Lower the bound, or keep those tensors on the CPU.",
            "held" => "Drop that reference.",
            _ => "Stop keeping those tensors, or keep their .item() or .detach().cpu().",
        };
        format!("empty_cache() will not help. {remedy}")
    }
}

fn matters_to_card(part: u64, rest: u64) -> bool {
    part * 100 >= (part + rest) * BLAMED_PERCENT
}

fn bytes_of(finding: &Value) -> u64 {
    finding["bytes"].as_u64().unwrap_or(0)
}

fn whereabouts(site: &Site, steps: Steps) -> Option<String> {
    let place = place(site.line.frame.as_ref()?);
    let in_backward = site.line.origin == Origin::Backward;
    let step = match steps.count() {
        0 => String::new(),
        1 if in_backward => ", first step".into(),
        count => format!(", after {count} backward passes"),
    };
    Some(format!("{} {place}{step}.", if in_backward { "In backward of" } else { "At" }))
}

fn describe(row: &LineUsage) -> String {
    let place = row.line.frame.as_deref().map_or("with no stack".into(), place_and_source);
    let what = match row.line.origin {
        Origin::Direct => "",
        Origin::Backward => "backward of ",
        Origin::Optimizer => "optimizer state from ",
        Origin::Import => "import at ",
    };
    format!("  {:>9}  {what}{place}", Amount(row.live))
}
