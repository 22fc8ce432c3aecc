//! Counting blocks, and closing an epoch: `cargo bench --bench epochs`.

use std::hint::black_box;

use caulk::ledger::{Ledger, Moment, Trends};
use caulk::types::{LineId, MIB, SiteId};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

fn count(criterion: &mut Criterion) {
    let mut ledger = Ledger::default();
    criterion.bench_function("ledger/allocate and free", |bench| {
        bench.iter(|| {
            let birth = ledger.allocated(black_box(SiteId(7)), black_box(MIB));
            black_box(&mut ledger).freed(birth, MIB);
        });
    });
}

/// Every site has a live block and a line of its own, which is the worst case.
fn close(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("epochs/close");
    for sites in [100, 1_000, 10_000, 100_000] {
        let (mut ledger, mut trends, mut clock) = (Ledger::default(), Trends::default(), 0.0);
        let line_of: Vec<_> = (0..sites).map(LineId).collect();
        for site in 0..sites {
            ledger.allocated(SiteId(site), MIB);
        }
        group.bench_function(BenchmarkId::from_parameter(format!("{sites} sites")), |bench| {
            bench.iter(|| {
                let statement = ledger.close();
                clock += 1.0;
                let now = Moment { epoch: statement.epoch, length: 1.0, clock };
                trends.observe(now, &statement.by_line(&line_of));
            });
        });
    }
}

criterion_group!(benches, count, close);
criterion_main!(benches);
