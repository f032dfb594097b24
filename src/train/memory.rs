//! Whether a batch fits in the host's memory when the CPU trains. A failed allocation cannot be recovered from.

use indicatif::HumanBytes;

use super::settings::Settings;
use crate::data::Split;
use crate::error::{Error, Result};
use crate::net::graph::{Graph, Op};

/// The memory that this process could get, in bytes.
#[derive(Clone, Copy)]
pub struct Room {
    /// If it had the machine to itself.
    at_most: u64,
    now: u64,
}

impl Room {
    /// The share of each of `ranks` on this machine. Unlimited where the system does not tell.
    pub fn of_this_machine(ranks: usize) -> Self {
        let Ok(mut system) = sysinfo::System::new() else { return Self { at_most: u64::MAX, now: u64::MAX } };
        system.refresh_memory();
        let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        let share = |memory: u64, swap: u64| match memory {
            0 => address_space(),
            _ => ((memory.min(container) + swap) / ranks as u64).min(address_space()),
        };
        Self {
            at_most: share(system.total_memory(), system.total_swap()),
            now: share(system.available_memory(), system.free_swap()),
        }
    }
}

/// What `ulimit -v` leaves.
pub fn address_space() -> u64 {
    #[cfg(target_os = "linux")]
    {
        let mut limit = libc::rlimit64 { rlim_cur: u64::MAX, rlim_max: u64::MAX };
        // SAFETY: it only fills in `limit`.
        unsafe { libc::getrlimit64(libc::RLIMIT_AS, &mut limit) };
        limit.rlim_cur
    }
    #[cfg(not(target_os = "linux"))]
    u64::MAX
}

/// The bytes that a step takes at its peak.
pub struct Need {
    per_image: u64,
    /// The weights, their EMA, gradients and momentum, and the copy of all that is kept to be saved.
    fixed: u64,
}

impl Need {
    pub fn of(graph: &Graph, settings: &Settings, split: &Split) -> Self {
        // The tape keeps the value of every node but BatchNorm, and the loss makes more of the outputs.
        let per_pixel = graph.nodes.iter().enumerate().map(|(id, node)| {
            let copies = if graph.outputs.contains(&id) { 3.0 } else { f64::from(!matches!(node.op, Op::Norm(_))) };
            copies * (size_of::<f32>() * node.channels) as f64 / (node.stride * node.stride) as f64
        });
        let side = settings.imgsz as f64 * (1.0 + settings.multi_scale.0);
        let sides = split.samples.iter().map(|sample| (sample.size.width as f64, sample.size.height as f64));
        let squarest = sides.map(|(width, height)| width.min(height) / width.max(height)).fold(0.0, f64::max);
        let pixels = side * side * if settings.rect && !settings.image_weights { squarest } else { 1.0 };
        let fixed = 8 * size_of::<f32>() as u64 * crate::net::summary::Summary::of(graph).parameters;
        Self { per_image: (per_pixel.sum::<f64>() * pixels) as u64, fixed }
    }

    pub fn bytes(&self, images: usize) -> u64 {
        self.fixed + self.per_image * images as u64
    }

    /// The most images that fit in `bytes`.
    fn images_in(&self, bytes: u64) -> usize {
        usize::try_from(bytes.saturating_sub(self.fixed) / self.per_image.max(1)).unwrap_or(usize::MAX)
    }

    /// The most images that fit with a fifth of the free memory to spare, but at least one.
    pub fn largest_batch(&self, room: Room) -> usize {
        self.images_in(room.now / 5 * 4).max(1)
    }

    /// Refuses a batch of `images` that cannot fit, and warns of one that fits only if other programs make room.
    pub fn check(&self, images: usize, room: Room) -> Result<()> {
        let bytes = HumanBytes(self.bytes(images));
        let cure = match self.images_in(room.now / 5 * 4) {
            0 => "lower --imgsz or use a smaller model, since even --batch-size 1 is too much".to_owned(),
            most => format!("lower --batch-size to {most} images a process, or lower --imgsz"),
        };
        let what = format!("a batch of {images} needs about {bytes} of memory on the CPU");
        if images > self.images_in(room.at_most) {
            return Err(Error::input(format!("{what}, and there is only {}; {cure}", HumanBytes(room.at_most))));
        }
        if images > self.images_in(room.now) {
            tracing::warn!("{what}, and only {} is free; close other programs, or {cure}", HumanBytes(room.now));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_refused_only_if_it_could_never_fit() {
        let (need, room) = (Need { per_image: 100, fixed: 50 }, Room { at_most: 1050, now: 500 });
        assert!(need.check(10, room).is_ok() && need.largest_batch(room) == 3);
        assert!(need.check(11, room).unwrap_err().to_string().contains("lower --batch-size to 3 images"));
        let error = Need { per_image: 2000, ..need }.check(1, room).unwrap_err().to_string();
        assert!(error.contains("--imgsz") && error.contains("even --batch-size 1"), "{error}");
    }
}
