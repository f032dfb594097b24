//! Python's pickle format, read as inert data.
//!
//! Nothing is imported or called: a call is recorded as its callee and arguments. Objects live in one list and
//! refer to each other by index, so cycles and deep nesting cost no stack, and sharing costs no memory.

use std::cell::Cell;
use std::collections::HashMap;

/// A yolov5x6 checkpoint with its EMA and optimiser has about 250,000.
const MAX_OPCODES: usize = 2_000_000;
/// Items and text bytes that may be looked at afterwards. A shared container counts each time it is visited.
const MAX_VISITS: usize = 20_000_000;

type Id = u32;

enum Object<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global(&'a str, &'a str),
    /// What `callee(*arguments)` would give, with the items and the attributes set on it later.
    Call {
        callee: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// Something kept outside the pickle.
    Persistent(Id),
    /// Bytes, huge integers and the like, which no model needs.
    Other,
}

pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    root: Id,
    visits_left: Cell<usize>,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let mut machine = Machine { input: bytes, ..Machine::default() };
        for _ in 0..MAX_OPCODES {
            let offset = bytes.len() - machine.input.len();
            let broken = || format!("its pickle breaks off or is invalid at byte {offset}");
            match machine.take_array().ok_or_else(broken)? {
                [b'.'] => {
                    let root = machine.pop().ok_or_else(broken)?;
                    return Ok(Self { objects: machine.objects, root, visits_left: Cell::new(MAX_VISITS) });
                }
                [opcode] => machine.step(opcode).ok_or_else(broken)?,
            }
        }
        Err(format!("its pickle is over the limit of {MAX_OPCODES} instructions"))
    }

    pub fn root(&self) -> Node<'_> {
        Node { pickle: self, id: self.root }
    }

    /// Past its budget a pickle shows only empty containers, so whatever was read from it must be discarded.
    pub fn is_exhausted(&self) -> bool {
        self.visits_left.get() == 0
    }

    fn afford(&self, visits: usize) -> bool {
        self.visits_left.set(self.visits_left.get().saturating_sub(visits + 1));
        !self.is_exhausted()
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// Runs one opcode of protocols 2 to 5.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(self.take_count(1)? as i64),
            b'M' => Object::Int(self.take_count(2)? as i64),
            b'J' => Object::Int(i32::from_le_bytes(self.take_array()?).into()),
            0x8a => long(self.take_counted(1)?),
            0x8b => long(self.take_counted(4)?),
            b'G' => Object::Float(f64::from_be_bytes(self.take_array()?)),
            0x8c | b'U' => text(self.take_counted(1)?),
            b'X' | b'T' => text(self.take_counted(4)?),
            0x8d => text(self.take_counted(8)?),
            b'C' => self.take_counted(1).map(|_| Object::Other)?,
            b'B' => self.take_counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => self.take_counted(8).map(|_| Object::Other)?,
            // An empty list, tuple or set; the same from the stack's top; tuples of 1 to 3.
            b']' | b')' | 0x8f => Object::Sequence(Vec::new()),
            b'l' | b't' | 0x91 => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop_many(usize::from(opcode - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_to_mark()?),
            b'c' => Object::Global(self.take_line()?, self.take_line()?),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module as usize], &self.objects[name as usize]) {
                    (Object::Text(module), Object::Text(name)) => Object::Global(module, name),
                    _ => return None,
                }
            }
            // REDUCE, NEWOBJ, and NEWOBJ_EX with its keyword arguments.
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_many(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call { callee: parts[0], arguments: parts[1], items: Vec::new(), state: None }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len() as Id);
        self.objects.push(object);
        Some(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            // PROTO and FRAME.
            0x80 => drop(self.take_count(1)?),
            0x95 => drop(self.take_count(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_to_mark()?),
            b'2' => self.stack.push(*self.stack.last()?),
            // The memo: PUT in three forms, GET in two.
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len(),
                    _ => self.take_count(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let key = self.take_count(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            // APPEND, SETITEM, and their forms for many.
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let new = match opcode {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                match self.top()? {
                    Object::Sequence(items) | Object::Dict(items) | Object::Call { items, .. } => items.extend(new),
                    _ => return None,
                }
            }
            // BUILD.
            b'b' => {
                let new = self.pop()?;
                if let Object::Call { state, .. } = self.top()? {
                    *state = Some(new);
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn take_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.input.split_off(..N)?.try_into().ok()
    }

    /// A little-endian number of `width` bytes.
    fn take_count(&mut self, width: usize) -> Option<usize> {
        let count = self.input.split_off(..width)?.iter().rev().fold(0, |count, &byte| count << 8 | u64::from(byte));
        count.try_into().ok()
    }

    fn take_counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.take_count(width)?;
        self.input.split_off(..count)
    }

    fn take_line(&mut self) -> Option<&'a str> {
        let end = self.input.iter().position(|&byte| byte == b'\n')?;
        std::str::from_utf8(&self.input.split_off(..=end)?[..end]).ok()
    }

    fn top(&mut self) -> Option<&mut Object<'a>> {
        self.objects.get_mut(*self.stack.last()? as usize)
    }

    fn pop(&mut self) -> Option<Id> {
        self.stack.pop()
    }

    fn pop_many(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.drain(self.stack.len().checked_sub(count)?..).collect())
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop_many(self.stack.len().checked_sub(mark)?)
    }
}

fn text(bytes: &[u8]) -> Object<'_> {
    std::str::from_utf8(bytes).map_or(Object::Other, Object::Text)
}

/// Little-endian two's complement of any length.
fn long(bytes: &[u8]) -> Object<'static> {
    if bytes.len() > 8 {
        return Object::Other;
    }
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    Object::Int(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
}

/// A view of one object.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pickle: &'a Pickle<'a>,
    id: Id,
}

/// A value without parts.
pub enum Scalar<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
}

impl<'a> Node<'a> {
    fn object(self) -> &'a Object<'a> {
        &self.pickle.objects[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn scalar(self) -> Option<Scalar<'a>> {
        match *self.object() {
            Object::None => Some(Scalar::None),
            Object::Bool(value) => Some(Scalar::Bool(value)),
            Object::Int(value) => Some(Scalar::Int(value)),
            Object::Float(value) => Some(Scalar::Float(value)),
            Object::Text(text) if self.pickle.afford(text.len()) => Some(Scalar::Text(text)),
            _ => None,
        }
    }

    pub fn is_none(self) -> bool {
        matches!(self.object(), Object::None)
    }

    pub fn text(self) -> Option<&'a str> {
        if let Scalar::Text(text) = self.scalar()? { Some(text) } else { None }
    }

    pub fn count(self) -> Option<usize> {
        if let Object::Int(value) = *self.object() { value.try_into().ok() } else { None }
    }

    /// The members of a list or tuple.
    pub fn items(self) -> Option<Vec<Self>> {
        let Object::Sequence(items) = self.object() else { return None };
        self.pickle.afford(items.len()).then(|| items.iter().map(|&id| self.at(id)).collect())
    }

    /// The entries of a dict or an `OrderedDict`, or else the attributes of an instance.
    pub fn entries(self) -> Option<impl DoubleEndedIterator<Item = (Self, Self)>> {
        let items = match self.object() {
            Object::Call { items, state: Some(state), .. } if items.is_empty() => match self.at(*state).object() {
                Object::Dict(attributes) => attributes,
                _ => return None,
            },
            Object::Dict(items) | Object::Call { items, .. } => items,
            _ => return None,
        };
        let pairs = items.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1])));
        self.pickle.afford(items.len()).then_some(pairs)
    }

    /// An entry or attribute, unless it is missing or `None`.
    pub fn get(self, key: &str) -> Option<Self> {
        let (_, value) = self.entries()?.rfind(|(name, _)| matches!(name.object(), Object::Text(it) if *it == key))?;
        (!value.is_none()).then_some(value)
    }

    /// The module and name of a class or function.
    pub fn global(self) -> Option<(&'a str, &'a str)> {
        if let Object::Global(module, name) = *self.object() { Some((module, name)) } else { None }
    }

    /// The callee and arguments of a call.
    pub fn call(self) -> Option<(Self, Self)> {
        let Object::Call { callee, arguments, .. } = *self.object() else { return None };
        Some((self.at(callee), self.at(arguments)))
    }

    pub fn persistent_id(self) -> Option<Self> {
        if let Object::Persistent(id) = *self.object() { Some(self.at(id)) } else { None }
    }
}
