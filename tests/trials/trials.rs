//! Trials of the C interface and the CUDA driver layer, on two simulated GPUs.
//!
//! They need `cuda/sim/run` and a process each, so `tests/python/reliability` builds and runs them.
//! Each panics at the first thing that is wrong, and otherwise prints its figures as JSON.

mod block;
mod faults;
mod gpu;
mod soak;
mod stress;

use std::{env, io, process};

use caulk::abi::memory::{caulk_free, caulk_malloc, caulk_record_stream};
use caulk::allocator;

const DEVICES: i32 = 2;

fn main() {
    block::exit_at_any_panic();
    let words: Vec<String> = env::args().skip(1).collect();
    let numbers: Vec<u64> = words.iter().skip(1).map(|word| word.parse().expect("a number")).collect();
    let figures = match (words.first().map(String::as_str), &numbers[..]) {
        (Some(trial @ ("faults" | "faults-unpooled")), &[seed, steps, ref most @ ..]) => {
            let plan = faults::Plan { seed, steps, is_pooled: trial == "faults" };
            faults::run(plan, most.first().map(|&most| most as usize))
        }
        (Some("stress"), &[seed, steps]) => stress::run(seed, steps),
        (Some("soak"), &[seed, epochs, operations, stacks]) => soak::run(seed, epochs, operations, stacks),
        _ => {
            eprintln!(
                "usage: faults[-unpooled] SEED STEPS [MOST] | stress SEED STEPS | soak SEED EPOCHS OPERATIONS STACKS"
            );
            process::exit(2)
        }
    };
    println!("{figures}");
}

/// Runs `body` in a forked child that may not hang, and says whether it ended well.
fn in_child(body: impl FnOnce()) -> Result<(), String> {
    const PATIENCE_SECONDS: u32 = 120;
    let mut status = 0;
    // SAFETY: the child never returns into the parent's code.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
        if child == 0 {
            libc::alarm(PATIENCE_SECONDS);
            body();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    match status {
        0 => Ok(()),
        libc::SIGALRM => Err("the child hung".into()),
        _ => Err(format!("the child ended with status {status:#x}")),
    }
}
