//! Launching a `#[cube]` function: the [`launch!`] macro, and the arguments that it takes.
//!
//! Every launch gets its own copy of its numbers, and says which buffers it writes. Barriers follow from that.

use std::cell::RefCell;
use std::hash::Hash;

use cubecl::prelude::*;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Buffer, Format};

// The element of an activation, the one that a convolution loads, and the one that it keeps in shared memory.
define_scalar!(pub Stored);
define_scalar!(pub Loaded);
define_scalar!(pub Staged);

/// The fewest workgroups along one axis that any API allows.
pub const MAX_WORKGROUPS: usize = 65535;
/// The push constants that every Vulkan device has.
const PUSHED_WORDS: usize = 32;

/// Collects the launches of some work, for a [`Queue`](super::Queue) to run.
pub struct Launcher {
    pub format: Format,
    /// No launch should do more arithmetic, so that a submission ends long before a watchdog resets the GPU.
    pub most_flops: usize,
    /// Whether kernels get their buffers through bindings, as in WGSL.
    pub(super) binds: bool,
    pub(super) launches: RefCell<Vec<Launch>>,
}

impl Launcher {
    /// Notes the arithmetic of the last launch. Only matrix products have enough to matter.
    pub fn count_flops(&self, flops: usize) {
        if let Some(last) = self.launches.borrow_mut().last_mut() {
            last.flops = flops;
        }
    }
}

/// One variant of a `#[cube]` function.
pub(super) struct Kernel {
    pub name: &'static str,
    /// Of all that the code depends on, but the device.
    pub key: u128,
    pub threads: usize,
    pub format: Format,
    /// For each buffer, whether it is bound only to be read. wgpu puts no barrier between launches that share only such.
    pub read_only: Vec<bool>,
    pub numbers: usize,
    pub define: Box<dyn Fn(&mut KernelBuilder) + Send + Sync>,
}

impl Kernel {
    /// With SPIR-V, the push constants start with the addresses of the buffers and of the numbers.
    pub fn address_words(&self) -> usize {
        2 * (self.read_only.len() + 1)
    }

    /// As many of the first numbers as fit follow them. Those cost a kernel neither a load nor a register.
    pub fn pushed_numbers(&self) -> usize {
        self.numbers.min(PUSHED_WORDS.saturating_sub(self.address_words()))
    }
}

pub(super) struct Launch {
    pub kernel: Kernel,
    pub workgroups: [u32; 3],
    pub buffers: Vec<(Buffer, Access)>,
    pub numbers: Vec<u32>,
    pub flops: usize,
}

/// Some columns of a buffer that is taken as a matrix. All three numbers count elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub offset: usize,
    pub pitch: usize,
    pub columns: usize,
}

/// What a launch does with one buffer. Without regions it may touch all of it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Access {
    pub writes: bool,
    pub regions: Option<Vec<Region>>,
}

impl Access {
    /// Whether the order of the two matters.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let lie_apart = |a: &Region, b: &Region| {
            a.pitch == b.pitch && (a.offset + a.columns <= b.offset || b.offset + b.columns <= a.offset)
        };
        let both = self.regions.as_ref().zip(other.regions.as_ref());
        (self.writes || other.writes) && !both.is_some_and(|(a, b)| a.iter().all(|a| b.iter().all(|b| lie_apart(a, b))))
    }
}

/// A buffer as a kernel's argument. The kernel gets all of it, but may promise to keep to some regions.
pub trait Touched {
    fn touched(&self) -> (&Buffer, Option<Vec<Region>>);
}

impl Touched for &Buffer {
    fn touched(&self) -> (&Buffer, Option<Vec<Region>>) {
        (self, None)
    }
}

/// A launch's arguments, while [`launch!`] collects them.
#[derive(Default)]
pub struct Arguments {
    buffers: Vec<(Buffer, Access)>,
    numbers: Vec<u32>,
    constants: Xxh3Default,
}

impl Arguments {
    pub fn buffer(&mut self, buffer: impl Touched, writes: bool) {
        let (buffer, regions) = buffer.touched();
        self.buffers.push((buffer.clone(), Access { writes, regions }));
    }

    pub fn number(&mut self, value: &impl Number) {
        value.write(&mut self.numbers);
    }

    pub fn constant(&mut self, value: &impl Hash) {
        value.hash(&mut self.constants);
    }

    /// # Safety
    /// Bounds are not checked, so the kernel must stay within its buffers.
    pub unsafe fn launch(
        mut self,
        gpu: &Launcher,
        (path, is_generic): (&'static str, bool),
        (workgroups, threads): ([usize; 3], usize),
        define: impl Fn(&mut KernelBuilder) + Send + Sync + 'static,
    ) {
        // wgpu does not let one launch bind a buffer in both ways.
        let is_written =
            |buffer: &Buffer| self.buffers.iter().any(|(it, access)| access.writes && it.raw == buffer.raw);
        let read_only: Vec<_> = self.buffers.iter().map(|(buffer, _)| gpu.binds && !is_written(buffer)).collect();
        self.constant(&(path, threads, is_generic.then(|| gpu.format.types()), &read_only));
        let Self { buffers, numbers, constants } = self;
        let (name, key) = (path.rsplit("::").next().unwrap_or(path), constants.digest128());
        let (format, define) = (gpu.format, Box::new(define));
        let kernel = Kernel { name, key, threads, format, read_only, numbers: numbers.len(), define };
        let workgroups = workgroups.map(|count| count as u32);
        gpu.launches.borrow_mut().push(Launch { kernel, workgroups, buffers, numbers, flops: 0 });
    }
}

/// A value that a kernel reads when it runs, as 32-bit words.
pub trait Number: CubeType + Copy {
    fn write(&self, words: &mut Vec<u32>);

    /// Makes the kernel read the same words. Of `self` only the type counts.
    fn declare(&self, builder: &mut KernelBuilder) -> Self::ExpandType;
}

impl Number for u32 {
    fn write(&self, words: &mut Vec<u32>) {
        words.push(*self);
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<Self> {
        <Self as LaunchArg>::expand(&(), builder)
    }
}

impl Number for usize {
    fn write(&self, words: &mut Vec<u32>) {
        words.push(u32::try_from(*self).expect("buffers are too small for an index over 32 bits"));
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<Self> {
        let word = 0u32.declare(builder);
        Self::__expand_cast_from(&builder.scope, word)
    }
}

impl Number for f32 {
    fn write(&self, words: &mut Vec<u32>) {
        words.push(self.to_bits());
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<Self> {
        let word = 0u32.declare(builder);
        Self::__expand_reinterpret(&builder.scope, word)
    }
}

pub fn declare_buffer<T: CubePrimitive>(builder: &mut KernelBuilder) -> NativeExpand<[T]> {
    <[T] as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder)
}

/// Declares a struct of [`Number`]s that the host fills in and a kernel reads.
macro_rules! numbers {
    ($(#[$doc:meta])* $vis:vis struct $name:ident { $($(#[$about:meta])* $open:vis $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, CubeType)]
        $vis struct $name { $($(#[$about])* $open $field: $type,)* }

        impl $crate::gpu::runtime::launch::Number for $name {
            fn write(&self, words: &mut Vec<u32>) {
                $($crate::gpu::runtime::launch::Number::write(&self.$field, words);)*
            }

            fn declare(&self, builder: &mut KernelBuilder) -> Self::ExpandType {
                type Expanded = <$name as CubeType>::ExpandType;
                Expanded { $($field: $crate::gpu::runtime::launch::Number::declare(&self.$field, builder),)* }
            }
        }
    };
}
pub(crate) use numbers;

/// `launch!(gpu, workgroups, threads, kernel<Types>(arguments,))`, inside `unsafe`. Each argument ends with a comma:
///
/// - `[buffer]` is read, and `mut [buffer]` may be written. A view in its place promises that only its columns are.
/// - `number` and `&struct_of_numbers` are read when the kernel runs.
/// - `const value` is compiled in, so each value makes a variant of the kernel.
macro_rules! launch {
    ($gpu:expr, $workgroups:expr, $threads:expr, $kernel:ident $(<$($type:ty),+>)? ($($arguments:tt)*)) => {{
        let mut all = $crate::gpu::runtime::launch::Arguments::default();
        launch!(@ all builder [$gpu, $workgroups, $threads, $kernel [$($($type),+)?]] [] $($arguments)*)
    }};
    (@ $all:ident $builder:ident $head:tt [$($done:tt)*] [$buffer:expr], $($rest:tt)*) => {{
        $all.buffer($buffer, false);
        launch!(@ $all $builder $head
            [$($done)* (it, $crate::gpu::runtime::launch::declare_buffer($builder), &it)] $($rest)*)
    }};
    (@ $all:ident $builder:ident $head:tt [$($done:tt)*] mut [$buffer:expr], $($rest:tt)*) => {{
        $all.buffer($buffer, true);
        launch!(@ $all $builder $head
            [$($done)* (mut it, $crate::gpu::runtime::launch::declare_buffer($builder), &mut it)] $($rest)*)
    }};
    (@ $all:ident $builder:ident $head:tt [$($done:tt)*] const $value:expr, $($rest:tt)*) => {{
        let value = $value;
        $all.constant(&value);
        launch!(@ $all $builder $head [$($done)* (it, value, it)] $($rest)*)
    }};
    (@ $all:ident $builder:ident $head:tt [$($done:tt)*] &$value:expr, $($rest:tt)*) => {{
        let value = $value;
        $all.number(&value);
        launch!(@ $all $builder $head
            [$($done)* (it, $crate::gpu::runtime::launch::Number::declare(&value, $builder), &it)] $($rest)*)
    }};
    (@ $all:ident $builder:ident $head:tt [$($done:tt)*] $value:expr, $($rest:tt)*) => {{
        let value = $value;
        $all.number(&value);
        launch!(@ $all $builder $head
            [$($done)* (it, $crate::gpu::runtime::launch::Number::declare(&value, $builder), it)] $($rest)*)
    }};
    (@ $all:ident $builder:ident [$gpu:expr, $workgroups:expr, $threads:expr, $kernel:ident [$($type:ty),*]]
        [$(($name:pat, $declared:expr, $passed:expr))*]) => {{
        let kernel = (concat!(module_path!(), "::", stringify!($kernel)), !stringify!($($type)*).is_empty());
        $all.launch($gpu, kernel, ($workgroups, $threads), move |$builder| {
            $(let $name = $declared;)*
            $kernel::expand::<$($type),*>(&$builder.scope, $($passed),*);
        })
    }};
}
pub(crate) use launch;
