//! Explains an out-of-memory error, on a thread that may not take the GIL.
//!
//! So it knows only the findings of the last epoch. The last few refusals are kept, for the Python package
//! to amend with a holder or with the anatomy of that moment.

mod cause;

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::cause::{Cause, Facts};
use super::errors::Unspilled;
use super::rounds::{self, Failure};
use super::{epochs, steps};
use crate::process::fork::ForkLock;
use crate::report::record::{Finding, OutOfMemoryRecord};
use crate::report::text::{Amount, place, place_and_source};
use crate::report::{self, LineUsage, Usage};
use crate::sites::{self, Origin, Site};
use crate::trace::record;
use crate::types::{Device, Memory};

const SHOWN_LINES: usize = 5;
/// Threads can be refused at once, each before another's exception is built.
const KEPT_REFUSALS: usize = 8;
/// A failure has a whole journal.
const KEPT_FAILURES: usize = 2;

/// A finding, and how it prints.
#[derive(Clone, Debug, Deserialize)]
pub struct Suspect {
    #[serde(flatten)]
    pub finding: Finding,
    pub text: Option<String>,
}

/// What the Python package knew at the last epoch.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Notes {
    /// None where no Python package reports.
    findings: Option<Vec<Suspect>>,
    steps: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Refusal {
    memory: Memory,
    cause: &'static str,
    /// Where the job was, the body of the error from its verdict on, and any last line about spilling.
    place: String,
    text: String,
    spilling: String,
    /// The cap that it suggests.
    suggested: Option<u64>,
    usage: report::record::Usage,
    #[serde(skip)]
    largest: String,
    #[serde(skip)]
    failure: Option<Arc<Failure>>,
    /// Whether Python has built its exception.
    #[serde(skip)]
    is_raised: bool,
}

static NOTES: ForkLock<Notes> = ForkLock::new();
/// Newest first.
static REFUSALS: ForkLock<VecDeque<Refusal>> = ForkLock::new();

pub fn publish(notes: Notes) {
    *NOTES.lock() = notes;
}

/// The findings that stood when Python last published, the most urgent first.
pub fn suspects() -> Vec<Suspect> {
    NOTES.lock().findings.clone().unwrap_or_default()
}

/// Appends the `oom` record, and returns the lines that follow PyTorch's first sentence.
///
/// `nodes` is how many autograd has made on this thread.
pub fn explain(device: Device, requested: u64, nodes: u64, spilling: Option<Unspilled>) -> String {
    record::refused(device, requested);
    let memory = Memory::Cuda(device);
    let site = sites::describe(sites::current());
    let epoch = epochs::open();
    let notes = NOTES.lock().clone();
    let steps = steps::of(device);
    let is_monitored = notes.findings.is_some();
    let unworded = |finding| Suspect { finding, text: None };
    let suspects = notes.findings.unwrap_or_else(|| epoch.findings().into_iter().map(unworded).collect());
    let nothing = Usage::new(0, 0, &[], &[]);
    let usage = epoch.usage.get(&memory).unwrap_or(&nothing);
    let has_begun = steps.count > 1 || epoch.index.0 > 0 || notes.steps.unwrap_or(0) > 0;
    let is_first_step = (has_begun || is_monitored || steps.count == 1).then_some(!has_begun);
    let place = whereabouts(&site, steps.count).unwrap_or_default();
    let facts = Facts { device, requested, epoch: epoch.index, usage, steps, is_first_step };
    let cause = Cause::among(&suspects, memory, usage.live).unwrap_or_else(|| facts.cause());
    let rows = || usage.lines.iter().filter(|row| row.live > 0).take(SHOWN_LINES);
    let largest: String = rows().map(describe).collect();
    let explanation = cause.explanation(usage.live, &largest);
    let suggested = if let Some(Unspilled::WouldHelp(cap)) = spilling { Some(cap) } else { None };
    let spilling = spilling.map(|why| format!("\n{why}")).unwrap_or_default();
    let text = format!("{place}{explanation}{spilling}");

    let failure = rounds::refused(memory, requested, nodes).map(Arc::new);
    let refusal = Refusal {
        memory,
        cause: cause.name(),
        place,
        text: explanation,
        spilling,
        suggested,
        usage: usage.totals(),
        largest,
        failure,
        is_raised: false,
    };
    {
        let mut refusals = REFUSALS.lock();
        refusals.push_front(refusal);
        refusals.truncate(KEPT_REFUSALS);
        refusals.iter_mut().skip(KEPT_FAILURES).for_each(|old| old.failure = None);
    }
    let sites: Vec<_> = rows().filter_map(LineUsage::as_site).collect();
    report::file::append(&OutOfMemoryRecord {
        epoch: Some(epoch.index),
        memory: memory.to_string(),
        requested: Some(requested),
        cause: cause.name(),
        text: text.clone(),
        at: site.line.frame,
        usage: [(memory, report::record::Usage { live_sites: sites.clone(), ..usage.totals() })].into(),
        sites,
        findings: suspects.iter().map(|suspect| suspect.finding.clone()).collect(),
        amends: false,
    });
    text
}

/// The refusal that this error's message tells of.
pub fn refusal(message: &str) -> Option<Refusal> {
    REFUSALS.lock().iter().find(|refusal| message.contains(&refusal.text)).cloned()
}

/// True for the first exception that tells of a refusal. A copy comes when the job's frames have changed.
pub fn is_first_raised(message: &str) -> bool {
    let mut refusals = REFUSALS.lock();
    let new = refusals.iter_mut().find(|refusal| !refusal.is_raised && message.contains(&refusal.text));
    new.map(|refusal| refusal.is_raised = true).is_some()
}

pub fn failure(message: &str) -> Option<Arc<Failure>> {
    refusal(message)?.failure
}

/// The cause and the text that should replace that refusal's, if one of these holds enough to be blamed.
pub fn blame(message: &str, suspects: &[Suspect]) -> Option<(&'static str, String)> {
    let Refusal { memory, usage, largest, .. } = refusal(message)?;
    let cause = Cause::among(suspects, memory, usage.live)?;
    Some((cause.name(), cause.explanation(usage.live, &largest)))
}

fn whereabouts(site: &Site, steps: u64) -> Option<String> {
    let place = place(site.line.frame.as_ref()?);
    let in_backward = site.line.origin == Origin::Backward;
    let step = match steps {
        0 => String::new(),
        1 if in_backward => ", first step".into(),
        1 => ", after the first backward pass".into(),
        count if in_backward => format!(", pass {count}"),
        count => format!(", after {count} backward passes"),
    };
    Some(format!("{} {place}{step}.\n", if in_backward { "In backward of" } else { "At" }))
}

fn describe(row: &LineUsage) -> String {
    let place = row.line.frame.as_deref().map_or("with no stack".into(), place_and_source);
    let what = match row.line.origin {
        Origin::Direct => "",
        Origin::Backward => "backward of ",
        Origin::Optimizer => "optimizer state from ",
        Origin::Import => "import at ",
    };
    format!("  {:>9}  {what}{place}\n", Amount(row.live))
}
