//! Traces as people really hand them in, and as no one should.

use std::io::{Read, Write, repeat};

use caulk::trace::parse::{self, Trace};
use caulk::trace::replay::needs;
use caulk::types::{GIB, MIB};
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const TRACE: &str = "# alloc-trace 1 job\nS 0 -\na 1000 0 0\na 3000000 7 0\nr 2 7\nf 2\ns\na 1 0 0\nf 2\n";

fn read(text: impl AsRef<[u8]>) -> Trace {
    parse::read(text.as_ref()).unwrap()
}

fn refusal(file: impl Read) -> String {
    parse::read(file).unwrap_err().to_string()
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::none());
    packed.write_all(text.as_bytes()).unwrap();
    packed.finish().unwrap()
}

#[test]
fn sizes_are_rounded_as_on_a_device() {
    let trace = read(TRACE);
    assert_eq!((trace.allocations, trace.streams, trace.peak_live), (3, 2, 1024 + 3_000_320));
}

#[test]
fn an_editors_changes_make_no_difference() {
    let plain = read(TRACE);
    assert_eq!(read(format!("\u{feff}{}", TRACE.replace('\n', "\r\n"))), plain);
    assert_eq!(read(TRACE.replace('\n', "\n\n  ").replace(" 0", "\t 0")), plain);
    assert_eq!(read(TRACE.trim_end()), plain);
    assert_eq!(read([b"S 1 caf\xe9.py:3\n", TRACE.as_bytes()].concat()), plain);
    assert_eq!(read(gzipped(TRACE)), plain);
}

#[test]
fn a_torn_end_loses_only_its_own_line() {
    let whole = read(TRACE).events;
    let packed = gzipped(&format!("{TRACE}a 4096 0 0\n"));
    for torn in
        [read(format!("{TRACE}a 4096 0")), read(format!("{TRACE}f 99")), read(&packed[..packed.len() - 12])]
    {
        assert!(torn.is_torn);
        assert_eq!(torn.events, whole);
    }
}

#[test]
fn each_fault_is_named() {
    let faulty = |line: &str| refusal(format!("{TRACE}{line}\n").as_bytes());
    assert_eq!(faulty("f 2"), "line 10, \"f 2\", names a block that is not live");
    assert!(faulty("r 4 0").ends_with("not live") && faulty("f 0").ends_with("not live"));
    for line in ["a -1 0 0", "a 1 0", "a 1 0 0 0", "a 1e3 0 0", "x", "a 99999999999999999999 0 0"] {
        assert!(faulty(line).contains("is not one of"), "{line}");
    }
    assert!(faulty("\x1b[2J").contains("\\u{1b}[2J"));
    assert!(refusal(TRACE.replace("trace 1", "trace 2").as_bytes()).ends_with("upgrade caulk"));
    assert!(refusal(&b"\xff\xfe#\0"[..]).contains("UTF-16"));
    assert!(refusal(&b"import torch\n"[..]).contains("neither a trace nor"));
    assert_eq!(refusal(&b""[..]), "it has no allocations");
}

#[test]
fn endless_files_are_refused() {
    let after_trace = |byte| refusal(TRACE.as_bytes().chain(repeat(byte)));
    assert!(after_trace(b'a').contains("is longer than"));
    assert!(after_trace(b'\n').contains("lines that are not events"));
    assert!(refusal(format!("a {} 0 0\n", u64::MAX).as_bytes()).contains("GiB live at line 1"));
    let streams: String = (0..2000).map(|stream| format!("a 1 {stream} 0\n")).collect();
    assert!(refusal(streams.as_bytes()).ends_with("1024 streams"));
}

#[test]
fn holes_between_live_blocks_cost_no_memory() {
    // Every other GiB is freed, and then a block comes that fits none of the holes.
    let frees: String = (1..=20).step_by(2).map(|back| format!("f {back}\n")).collect();
    let trace = read(format!("{}{frees}s\na {} 0 0\n", format!("a {GIB} 0 0\n").repeat(20), 10 * GIB));
    let smallest = needs(&trace).smallest_device.unwrap();
    assert!((20 * GIB..=20 * GIB + 64 * MIB).contains(&smallest), "{smallest}");
}

#[test]
fn a_refused_request_is_priced_apart_from_the_job() {
    let needs = needs(&read(format!("a {GIB} 0 0\n# refused {GIB}\n# refused {}\nf 1\n", u64::MAX)));
    assert_eq!((needs.smallest_device, needs.device_for_refusal), (Some(GIB), Some(2 * GIB)));
}

fn line() -> impl Strategy<Value = Vec<u8>> {
    let size = prop_oneof![4 => 0..2 * MIB, 4 => 0..GIB, 1 => (0..64_u32).prop_map(|bits| u64::MAX >> bits)];
    prop_oneof![
        12 => (size.clone(), 0..4).prop_map(|(size, stream)| format!("a {size} {stream} 0\n").into_bytes()),
        3 => (1..3).prop_map(|back| format!("f {back}\n").into_bytes()),
        2 => (0..4).prop_map(|stream| format!("r 1 {stream}\n").into_bytes()),
        1 => size.prop_map(|size| format!("# refused {size}\ns\n").into_bytes()),
        1 => prop::collection::vec(any::<u8>(), 0..4),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_file_is_refused_or_needs_at_least_its_live_bytes(lines in prop::collection::vec(line(), 0..16)) {
        if let Ok(trace) = parse::read(&lines.concat()[..]) {
            let needs = needs(&trace);
            prop_assert!(needs.footprint.unwrap() >= trace.peak_live);
            prop_assert!(needs.smallest_device.unwrap() >= trace.peak_live);
        }
    }
}
