//! Replaces random blocks among as many live ones as its argument says, for callgrind to count.
//!
//! Times grow with cache misses too. Instructions show the algorithm alone.

use std::env;
use std::hint::black_box;

use caulk::driver::model::Model;
use caulk::pool::{Config, Pool};
use caulk::types::{GIB, Stream};
use fastrand::Rng;

const DEVICE: u64 = 1024 * GIB;

#[inline(never)]
fn counted(replacements: usize, replace: &mut dyn FnMut()) {
    (0..replacements).for_each(|_| replace());
}

fn main() {
    let number = |index| env::args().nth(index).and_then(|text| text.parse::<usize>().ok());
    let (Some(count), Some(replacements)) = (number(1), number(2)) else {
        return eprintln!("usage: instructions LIVE_BLOCKS REPLACEMENTS");
    };
    let mut rng = Rng::with_seed(0);
    let mut pool = Pool::new(Model::new(DEVICE, 100), Config { limit: DEVICE, aliases: true });
    let allocate = |pool: &mut Pool<Model, ()>, rng: &mut Rng| {
        let size = (9.0 + 13.0 * rng.f64()).exp2() as u64;
        pool.driver().finish_all();
        pool.allocate(size, Stream::DEFAULT, |_| ()).expect("there is room")
    };
    let mut live: Vec<_> = (0..count).map(|_| allocate(&mut pool, &mut rng)).collect();
    let mut replace = || {
        let block = &mut live[rng.usize(..count)];
        black_box(pool.free(*block));
        *block = allocate(&mut pool, &mut rng);
    };
    // Holes open only as blocks are replaced.
    (0..2 * count).for_each(|_| replace());
    counted(replacements, &mut replace);
}
