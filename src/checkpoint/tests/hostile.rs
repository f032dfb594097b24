//! Files made to exhaust or crash a reader, and seeded mutations of sound ones.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use zip::CompressionMethod::{Deflated, Stored};

use super::torch::{Object, Saver, dict, instance, list, text};
use super::*;

/// Mends the checksum, so that the parser behind it is reached.
fn resealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len().saturating_sub(8));
    let checksum = xxhash_rust::xxh3::xxh3_64(&bytes);
    [bytes, checksum.to_be_bytes().into()].concat()
}

fn mpk_with_item(item: &[u8]) -> Vec<u8> {
    resealed([b"\x83\xaeformat_version\x01\xa4item", item, b"\xa8checksum\xc4\x08________"].concat())
}

fn pt_with(saver: &mut Saver, key: &str, value: Object) -> Vec<u8> {
    let model = saver.model(&Weights::new(), vec![(key, value)]);
    saver.file(&model)
}

/// Stores an object in the memo.
fn put(object: Object, key: u8) -> Object {
    [object, vec![b'q', key]].concat()
}

fn get(key: u8) -> Object {
    vec![b'h', key]
}

#[test]
fn lengths_that_a_file_only_claims_reserve_nothing() {
    let saver = Saver::new("HalfStorage");
    assert_refused(&saver.file(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), "breaks off");
    assert_refused(&saver.file(b"Nr\xff\xff\xff\xff"), "holds no model");
    for claim in [0xdd, 0xdf, 0xc6, 0xdb] {
        assert_refused(&mpk_with_item(&[claim, 0xff, 0xff, 0xff, 0xff]), "damaged");
    }
}

#[test]
fn deep_nesting_and_cycles_do_not_overflow_the_stack() {
    let saver = &mut Saver::new("HalfStorage");
    assert_refused(&mpk_with_item(&[0x91; 100_000]), "levels");
    assert_refused(&pt_with(saver, "yaml", [vec![b'N'], vec![0x85; 100_000]].concat()), "nesting");
    assert_refused(&pt_with(saver, "yaml", [put(b"]".to_vec(), 1), get(1), b"a".to_vec()].concat()), "nesting");
    let own_child = [put(b"}".to_vec(), 1), text("_modules"), dict([("m", get(1))]), b"s".to_vec()].concat();
    assert_refused(&pt_with(saver, "_modules", dict([("m", own_child)])), "nest deeper");
}

#[test]
fn shared_objects_do_not_multiply_without_bound() {
    let saver = &mut Saver::new("HalfStorage");
    // Each level holds the one below it a hundred times.
    let tower = |level: &dyn Fn(Vec<Object>) -> Object| {
        (1..8).fold(put(list([]), 0), |below, key| put(level([vec![below], vec![get(key - 1); 99]].concat()), key))
    };
    assert_refused(&pt_with(saver, "yaml", tower(&|items| list(items))), "limit");
    let modules = tower(&|items| instance([("_modules", dict(items.into_iter().map(|item| ("m", item))))]));
    assert_refused(&pt_with(saver, "_modules", dict([("m", modules)])), "limit");
}

#[test]
fn a_tensor_stays_inside_its_storage_and_in_proportion_to_the_file() {
    let huge = i64::MAX;
    let views: [(i64, &[i64], &[i64], &str); 6] = [
        (1, &[4], &[1], "outside"),
        (huge, &[2, 2], &[huge, huge], "outside"),
        (0, &[huge, huge], &[0, 0], "outside"),
        (0, &[1 << 20, 1 << 12], &[0, 0], "limit"),
        (3, &[4], &[-1], "not a plain"),
        (0, &[4], &[], "not a plain"),
    ];
    for (offset, shape, strides, reason) in views {
        let saver = &mut Saver::new("HalfStorage");
        let buffers = dict([("x", saver.view(&[0.0; 4], offset, shape, strides))]);
        assert_refused(&pt_with(saver, "_buffers", buffers), reason);
    }
}

#[test]
fn a_zip_bomb_and_a_flood_of_values_are_refused() {
    let saver = Saver::new("HalfStorage");
    assert_refused(&saver.file_of_pickle(&vec![b'N'; 33 << 20], Deflated), "would unpack");
    assert_refused(&saver.file_of_pickle(&vec![b'N'; 3 << 20], Stored), "instructions");
    assert_refused(&mpk_with_item(&[&b"\xdd\x00\x30\x00\x00"[..], &vec![0xc0; 3 << 20]].concat()), "values");
}

fn mutate(original: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..random.random_range(1..=4) {
        let at = random.random_range(0..bytes.len());
        let span = at..bytes.len().min(at + random.random_range(1..40));
        match random.random_range(0..6) {
            0 => bytes[at] ^= 1 << random.random_range(0..8),
            1 => bytes[at] = random.random(),
            2 => bytes[span].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            3 => bytes[at] = 0,
            4 => drop(bytes.drain(span)),
            _ => {
                let (copy, to) = (bytes[span].to_vec(), random.random_range(0..bytes.len()));
                bytes.splice(to..to, copy);
            }
        }
    }
    bytes
}

/// Feeds mutations of `original`, packed by `pack`, to the reader, and whatever loads to the model's checks.
/// `YOLOTRAIN_FUZZ_ROUNDS` makes a fuzzing pass of it.
fn survive_mutations(original: &[u8], pack: &dyn Fn(Vec<u8>) -> Vec<u8>) {
    let rounds = std::env::var("YOLOTRAIN_FUZZ_ROUNDS").map_or(600, |rounds| rounds.parse().unwrap());
    let mut loaded = 0;
    for seed in 0..rounds {
        let file = pack(mutate(original, &mut ChaCha8Rng::seed_from_u64(seed)));
        let attempt = || {
            let Checkpoint { spec, weights, .. } = decode(&file, Prefer::Ema, "mutant").ok()?;
            crate::net::params::check_weights(
                &crate::families::Architecture::build(&spec, "mutant").ok()?.graph,
                &weights,
                "mutant",
            )
            .ok()
        };
        loaded += u64::from(std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("seed {seed}")).is_some());
    }
    assert!(0 < loaded && loaded < rounds, "{loaded} of {rounds} loaded, so the mutations miss the reader");
}

fn sound_pickle() -> (Saver, Vec<u8>) {
    let mut saver = Saver::new("HalfStorage");
    let model = saver.model(&weights(1.0), vec![("names", list([put(text("a"), 0), get(0)]))]);
    (saver, [b"\x80\x02".to_vec(), dict([("model", model)]), b".".to_vec()].concat())
}

#[test]
fn a_mutated_pickle_loads_or_is_refused() {
    let (saver, pickle) = sound_pickle();
    survive_mutations(&pickle, &|pickle| saver.file_of_pickle(&pickle, Stored));
}

#[test]
fn a_mutated_zip_archive_loads_or_is_refused() {
    let (saver, pickle) = sound_pickle();
    survive_mutations(&saver.file_of_pickle(&pickle, Deflated), &|file| file);
}

#[test]
fn a_mutated_mpk_with_a_mended_checksum_loads_or_is_refused() {
    survive_mutations(&encode(&resumable()), &resealed);
}
