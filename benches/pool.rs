//! The cost of placing and freeing one block in a warm pool, by the number of live blocks.

use std::hint::black_box;

use caulk::driver::model::Model;
use caulk::pool::{Config, Pool};
use caulk::types::{GIB, KIB, MIB, Stream};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use fastrand::Rng;

/// Replaces a random live block with one of a random size, so that holes of many sizes stay open.
fn replace_a_block(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pool");
    for (name, sizes, count) in [
        ("small", 1..64 * KIB, 1_000),
        ("small", 1..64 * KIB, 10_000),
        ("small", 1..64 * KIB, 100_000),
        ("large", MIB..64 * MIB, 100),
        ("large", MIB..64 * MIB, 1_000),
    ] {
        let mut rng = Rng::with_seed(0);
        let mut pool = Pool::new(Model::new(80 * GIB, 100), Config { limit: 80 * GIB, aliases: true });
        let allocate = |pool: &mut Pool<Model, ()>, rng: &mut Rng| {
            pool.driver().finish_all();
            pool.allocate(rng.u64(sizes.clone()), Stream::DEFAULT, |_| ()).expect("there is room")
        };
        let mut live: Vec<_> = (0..count).map(|_| allocate(&mut pool, &mut rng)).collect();
        group.bench_function(BenchmarkId::new(name, count), |bencher| {
            bencher.iter(|| {
                let block = &mut live[rng.usize(..count)];
                black_box(pool.free(*block));
                *block = allocate(&mut pool, &mut rng);
            });
        });
    }
    group.finish();
}

criterion_group!(benches, replace_a_block);
criterion_main!(benches);
