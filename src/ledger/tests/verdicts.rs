//! What is a trend and what is not.

use super::job::Job;
use crate::ledger::{Trend, Verdict};
use crate::types::{KIB, MIB};

/// One letter for each epoch: `L` for a leak, `G` for growing, and a dot for neither.
fn letters(epochs: &[Vec<Trend>]) -> String {
    let letter = |trends: &Vec<Trend>| match trends.first().map(|trend| trend.verdict) {
        Some(Verdict::Leak) => 'L',
        Some(Verdict::Growing) => 'G',
        None => '.',
    };
    epochs.iter().map(letter).collect()
}

fn verdicts(epochs: u32, body: impl FnMut(&mut Job)) -> String {
    letters(&Job::default().run(epochs, body))
}

/// Keeps a block of each size in turn, one an epoch. Zero keeps none.
fn keeping(mebibytes: &[u64]) -> Vec<Vec<Trend>> {
    Job::default().run(mebibytes.len() as u32, |job| match mebibytes[job.epoch as usize] {
        0 => {}
        size => job.keep(0, size * MIB),
    })
}

/// How many of 200 seeded jobs of 100 epochs ever have a trend.
fn alarms<Body: FnMut(&mut Job)>(new_body: impl Fn() -> Body) -> usize {
    (0..200)
        .filter(|&seed| Job::seeded(seed).run(100, new_body()).iter().any(|trends| !trends.is_empty()))
        .count()
}

#[test]
fn a_leak_is_found_at_its_third_rise_with_its_rate() {
    let epochs = keeping(&[2; 6]);
    assert_eq!(letters(&epochs), "...LLL");
    let Trend { bytes_per_epoch, blocks_per_epoch, grown, live, since, epochs, .. } = epochs[5][0];
    assert_eq!((bytes_per_epoch, blocks_per_epoch, grown, live.bytes), (2 * MIB, 1.0, 10 * MIB, 12 * MIB));
    assert_eq!((since.0, epochs), (1, 5));
}

#[test]
fn a_leak_that_starts_late_is_found_as_quickly() {
    assert_eq!(letters(&keeping(&[0, 0, 0, 0, 1, 1, 1, 1])), "......LL");
}

#[test]
fn warm_up_and_one_time_steps_are_not_leaks() {
    assert_eq!(letters(&keeping(&[9, 9, 9, 0, 0, 0])), "......");
    assert_eq!(letters(&keeping(&[0, 0, 9, 0, 0, 0, 0, 0, 9, 9, 0, 0])), "............");
}

#[test]
fn a_one_time_step_does_not_count_toward_a_leaks_rate() {
    let epochs = keeping(&[0, 90, 1, 1, 1, 90, 1]);
    assert_eq!(letters(&epochs), "....LLL");
    assert_eq!(epochs[6][0].bytes_per_epoch, MIB);
}

#[test]
fn a_cache_that_levels_off_is_not_a_leak() {
    assert_eq!(letters(&keeping(&[64, 32, 16, 8, 4, 2, 1, 0])), "........");
}

#[test]
fn a_trend_is_withdrawn_as_soon_as_it_stops() {
    assert_eq!(letters(&keeping(&[20, 20, 20, 20, 20, 0, 0])), "...LL..");
    assert_eq!(letters(&keeping(&[20, 20, 20, 20, 20, 1, 0])), "...LL..");
}

#[test]
fn a_long_leak_survives_one_quiet_epoch() {
    assert_eq!(letters(&keeping(&[1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1])), "...LLLLLLLLL");
    assert_eq!(letters(&keeping(&[1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0])), "...LLLLLLL..");
}

#[test]
fn a_leak_in_every_third_epoch_stands_between_its_rises() {
    let epochs = keeping(&[0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 3, 0, 0, 0]);
    assert_eq!(letters(&epochs), "........LLLLLL.");
    assert_eq!(epochs[10][0].bytes_per_epoch, MIB);
}

#[test]
fn windows_of_unequal_length_give_the_rate_of_the_last() {
    let lengths = [8, 16, 32, 64, 5, 128, 100];
    let epochs = Job::default().run(7, |job| {
        let steps = lengths[job.epoch as usize];
        job.length = Some(steps as f64);
        job.keep(0, steps * 64 * KIB);
    });
    assert_eq!(letters(&epochs), "...LLLL");
    assert_eq!(epochs[6][0].bytes_per_epoch, 6400 * KIB);
}

#[test]
fn equal_gains_in_doubling_windows_are_levelling_off() {
    let found = verdicts(8, |job| {
        job.length = Some(f64::from(8 << job.epoch));
        job.keep(0, MIB);
    });
    assert_eq!(found, "........");
}

#[test]
fn one_leak_through_several_stacks_is_one_trend() {
    let epochs = Job::default().run(5, |job| job.keep(job.epoch % 4, MIB));
    assert_eq!(letters(&epochs), "...LL");
    assert_eq!((epochs[4].len(), epochs[4][0].bytes_per_epoch), (1, MIB));
}

#[test]
fn small_growth_is_reported_only_when_it_adds_up() {
    assert!(!verdicts(50, |job| job.keep(0, 16 * KIB)).contains('L'));
    assert_eq!(verdicts(4100, |job| job.keep(0, 16 * KIB)).find('L'), Some(4096));
    let spread = Job::default().run(4, |job| (0..20).for_each(|line| job.keep(line * 10, 16 * KIB)));
    assert!(spread[3].len() == 20 && spread[3].iter().all(Trend::is_minor));
}

#[test]
fn a_ring_that_fills_during_warm_up_is_not_a_leak() {
    let found = verdicts(8, |job| {
        (0..10).for_each(|_| job.keep(0, MIB));
        job.keep_only(30);
    });
    assert_eq!(found, "........");
}

#[test]
fn a_list_cleared_each_epoch_is_not_a_leak_even_if_it_gets_longer() {
    let found = verdicts(20, |job| {
        job.keep_only(0);
        (0..10 + job.epoch).for_each(|_| job.keep(0, MIB));
    });
    assert_eq!(found, ".".repeat(20));
}

#[test]
fn a_sawtooth_is_mistaken_only_once() {
    let found = verdicts(20, |job| {
        if job.epoch % 5 == 0 {
            job.keep_only(0);
        }
        job.keep(0, MIB);
    });
    assert_eq!(found, "...LL...............");
}

#[test]
fn a_cache_grown_by_cat_is_growing() {
    for steps in [1, 10] {
        let (mut cache, mut size) = (None, 0);
        let found = verdicts(5, |job| {
            for _ in 0..steps {
                size += MIB;
                job.assign(&mut cache, 0, size);
            }
        });
        assert_eq!(found, "...GG");
    }
}

#[test]
fn a_cache_that_is_copied_on_another_line_is_growing() {
    let (mut cache, mut size) = (None, 0);
    let found = verdicts(5, |job| {
        for _ in 0..10 {
            size += MIB;
            job.assign(&mut cache, 0, size);
            job.assign(&mut cache, 10, size);
        }
    });
    assert_eq!(found, "...GG");
}

#[test]
fn the_last_epoch_withdraws_nothing_and_keeps_the_rate() {
    for (leaks, survive) in [(0, 0), (1, 100)] {
        let mut job = Job::default();
        job.run(4, |job| job.keep(0, 4 * MIB));
        (0..leaks).for_each(|_| job.keep(0, MIB));
        job.keep_only(survive);
        let last = job.close(true);
        assert_eq!((last.len(), last[0].verdict, last[0].bytes_per_epoch), (1, Verdict::Leak, 4 * MIB));
    }
}

#[test]
fn ragged_batches_raise_no_alarm() {
    for steps in [1, 2, 8] {
        let count = alarms(|| {
            let mut batch = None;
            move |job: &mut Job| {
                for _ in 0..steps {
                    let size = job.ragged(8 * MIB);
                    job.assign(&mut batch, 0, size);
                }
            }
        });
        assert_eq!(count, 0, "with {steps} steps an epoch");
    }
}

#[test]
fn a_full_ring_of_ragged_blocks_raises_no_alarm() {
    for (steps, capacity) in [(1, 3), (10, 10), (10, 30)] {
        let count = alarms(|| {
            move |job: &mut Job| {
                for _ in 0..steps {
                    let size = job.ragged(MIB);
                    job.keep(0, size);
                    job.keep_only(capacity);
                }
            }
        });
        assert_eq!(count, 0, "with {steps} steps an epoch and room for {capacity}");
    }
}

#[test]
fn a_cache_with_a_budget_in_bytes_raises_no_alarm() {
    let count = alarms(|| {
        |job: &mut Job| {
            for _ in 0..20 {
                let size = job.ragged(MIB);
                job.keep(0, size);
                while job.kept.iter().map(|block| block.1).sum::<u64>() > 40 * MIB {
                    job.keep_only(job.kept.len() - 1);
                }
            }
        }
    });
    assert_eq!(count, 0);
}

#[test]
fn episodes_of_random_length_raise_no_alarm() {
    let count = alarms(|| {
        |job: &mut Job| {
            for _ in 0..100 {
                job.keep(0, MIB);
                if job.below(10) == 0 {
                    job.keep_only(0);
                }
            }
        }
    });
    assert_eq!(count, 0);
}

#[test]
fn a_leak_of_ragged_blocks_is_found_in_time_and_stays() {
    for seed in 0..200 {
        let epochs = Job::seeded(seed).run(30, |job| {
            for _ in 0..16 {
                let size = job.ragged(MIB);
                job.keep(0, size);
            }
        });
        assert_eq!(letters(&epochs), format!("...{}", "L".repeat(27)), "seed {seed}");
        assert!(epochs[29][0].bytes_per_epoch.abs_diff(16 * MIB) < 16 * MIB / 5, "seed {seed}");
    }
}

#[test]
fn a_leak_under_a_larger_ragged_batch_on_the_same_line_is_found_and_stays() {
    for seed in 0..200 {
        let mut batch = None;
        let epochs = Job::seeded(seed).run(30, |job| {
            job.keep(0, MIB);
            let size = job.ragged(50 * MIB);
            job.assign(&mut batch, 1, size);
        });
        assert_eq!(letters(&epochs[4..]), "L".repeat(26), "seed {seed}");
        assert!(epochs[4..].iter().all(|trends| trends[0].bytes_per_epoch == MIB), "seed {seed}");
    }
}
