//! The pickle stack machine, for protocols 0 to 5. It is iterative, and its work is bounded.

use std::ops::Range;

use samemodel_base::bytes::{Bytes, Cursor, Memory, Slice};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits::{self, Limit};

use super::memo::Memo;
use super::{Heap, Instance, Node, Object, fetches};

/// Longer text and bytes are left in the file.
const INLINE_BYTES: u64 = 4096;
const MOST_RESERVED: u64 = 1 << 22;

/// May put something small in the place of an object that has just been given its state.
type Fold<'a> = &'a mut dyn FnMut(&Heap, Object) -> Result<Option<Object>>;

/// Reads one pickle, and leaves `input` just after it.
pub fn load(input: &mut Cursor) -> Result<(Heap, Object)> {
    // Room that is never touched costs nothing, while growing by doubling would hold each list twice.
    let room = (input.blob().len() / 4).min(MOST_RESERVED) as usize;
    let mut machine = Machine::new(input, Memo::All(Vec::with_capacity(room / 2)));
    machine.heap.nodes.reserve(room / 2);
    machine.heap.tuples.reserve(room);
    machine.run(limits::PICKLE_OPCODES, None)
}

/// Reads a pickle of millions of small objects, and frees each that `fold` replaces.
pub fn load_folding(file: &Bytes, fold: Fold) -> Result<(Heap, Object)> {
    let mut input = Cursor::new(file.clone());
    let Some(fetched) = fetches::scan(Cursor::new(file.clone()))? else { return load(&mut input) };
    let memo = Memo::Fetched(fetched.into_iter().map(|index| (index, None)).collect(), 0);
    Machine::new(&mut input, memo).run(limits::TABLE_OPCODES, Some(fold))
}

struct Machine<'a> {
    input: &'a mut Cursor,
    file: Bytes,
    heap: Heap,
    stack: Vec<Object>,
    marks: Vec<usize>,
    memo: Memo,
    inline_bytes: u64,
    /// Objects in lists, sets and dicts.
    members: u64,
    /// Nodes below this may be referred to from more than one place, and so cannot be freed.
    pinned: usize,
    empty_tuple: Option<Object>,
}

impl<'a> Machine<'a> {
    fn new(input: &'a mut Cursor, memo: Memo) -> Self {
        let (file, heap, stack, marks) = (input.blob().clone(), Heap::default(), Vec::new(), Vec::new());
        Self { input, file, heap, stack, marks, memo, inline_bytes: 0, members: 0, pinned: 0, empty_tuple: None }
    }

    fn run(mut self, most_opcodes: Limit, mut fold: Option<Fold>) -> Result<(Heap, Object)> {
        for opcodes in 0..most_opcodes.most {
            match (self.input.byte()?, &mut fold) {
                (b'.', _) => return self.pop().map(|root| (Heap { opcodes, ..self.heap }, root)),
                (b'b', Some(fold)) => self.build().and_then(|()| self.fold(*fold))?,
                (opcode, _) => self.step(opcode)?,
            }
            // A member takes a quarter of the memory of an object.
            let members = self.members + (self.stack.len() + self.marks.len() + self.heap.tuples.len()) as u64;
            if self.heap.nodes.len() as u64 + members / 4 > limits::PICKLE_OBJECTS.most {
                return Err(limits::PICKLE_OBJECTS.exceeded(self.file.name()));
            }
        }
        Err(most_opcodes.exceeded(self.file.name()))
    }

    /// All nodes since the folded one were made for its state, unless they are pinned.
    fn fold(&mut self, fold: Fold) -> Result<()> {
        let top = self.top()?;
        let (Object::Node(first), Some(folded)) = (top, fold(&self.heap, top)?) else { return Ok(()) };
        self.stack.pop();
        self.stack.push(folded);
        let Heap { nodes, text, tuples, .. } = &mut self.heap;
        let end = if first as usize >= self.pinned { first as usize } else { nodes.len() };
        for node in nodes.drain(end..).rev() {
            match node {
                Node::Text(range) | Node::Global(range) => {
                    self.inline_bytes = self.inline_bytes.saturating_sub(range.len() as u64);
                    text.truncate(range.start as usize);
                }
                Node::Tuple(range) => tuples.truncate(range.start as usize),
                Node::List(members) | Node::Set(members) | Node::Dict(members) => self.members -= members.len() as u64,
                _ => {}
            }
        }
        Ok(())
    }

    fn pin(&mut self) {
        self.pinned = self.heap.nodes.len();
    }

    /// Opcodes are named as in Python's `pickletools`.
    #[inline]
    fn step(&mut self, opcode: u8) -> Result<()> {
        let pushed = match opcode {
            0x80 /* PROTO */ => return self.input.byte().map(|protocol| self.heap.protocol = protocol),
            0x95 /* FRAME */ => return self.input.skip(8),
            0x98 /* READONLY_BUFFER */ => return Ok(()),
            b'(' /* MARK */ => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'0' /* POP */ if self.marks.last() == Some(&self.stack.len()) => return self.mark().map(drop),
            b'0' /* POP */ => return self.pop().map(drop),
            b'1' /* POP_MARK */ => return self.mark().map(|start| self.stack.truncate(start)),
            b'2' /* DUP */ => self.top().inspect(|_| self.pin())?,

            b'p' /* PUT */ => return self.parse_line().and_then(|index| self.remember(index)),
            b'q' /* BINPUT */ => return self.unsigned::<1>().and_then(|index| self.remember(index)),
            b'r' /* LONG_BINPUT */ => return self.unsigned::<4>().and_then(|index| self.remember(index)),
            0x94 /* MEMOIZE */ => return self.remember(self.memo.len()),
            b'g' /* GET */ => self.parse_line().and_then(|index| self.recall(index))?,
            b'h' /* BINGET */ => self.unsigned::<1>().and_then(|index| self.recall(index))?,
            b'j' /* LONG_BINGET */ => self.unsigned::<4>().and_then(|index| self.recall(index))?,

            b'N' /* NONE */ => Object::None,
            0x88 /* NEWTRUE */ => Object::Bool(true),
            0x89 /* NEWFALSE */ => Object::Bool(false),
            b'K' /* BININT1 */ => Object::Int(self.unsigned::<1>()? as i64),
            b'M' /* BININT2 */ => Object::Int(self.unsigned::<2>()? as i64),
            b'J' /* BININT */ => Object::Int(i32::from_le_bytes(self.input.array()?).into()),
            b'I' | b'L' /* INT, LONG */ => self.decimal_integer()?,
            0x8a /* LONG1 */ => self.unsigned::<1>().and_then(|length| self.binary_integer(length))?,
            0x8b /* LONG4 */ => self.unsigned::<4>().and_then(|length| self.binary_integer(length))?,
            b'F' /* FLOAT */ => Object::Float(self.parse_line()?),
            b'G' /* BINFLOAT */ => Object::Float(f64::from_be_bytes(self.input.array()?)),

            0x8c | b'U' /* SHORT_BINUNICODE, SHORT_BINSTRING */ => self.text::<1>()?,
            b'X' | b'T' /* BINUNICODE, BINSTRING */ => self.text::<4>()?,
            0x8d /* BINUNICODE8 */ => self.text::<8>()?,
            b'C' /* SHORT_BINBYTES */ => self.bytes::<1>()?,
            b'B' /* BINBYTES */ => self.bytes::<4>()?,
            0x8e | 0x96 /* BINBYTES8, BYTEARRAY8 */ => self.bytes::<8>()?,

            b')' /* EMPTY_TUPLE */ => self.empty_tuple(),
            0x85..=0x87 /* TUPLE1 to TUPLE3 */ => self.last(usize::from(opcode - 0x84)).map(|start| self.tuple_from(start))?,
            b't' /* TUPLE */ => self.mark().map(|start| self.tuple_from(start))?,
            b']' /* EMPTY_LIST */ => self.add(Node::List(Vec::new())),
            b'}' /* EMPTY_DICT */ => self.add(Node::Dict(Vec::new())),
            0x8f /* EMPTY_SET */ => self.add(Node::Set(Vec::new())),
            b'l' /* LIST */ => self.collection(Node::List)?,
            b'd' /* DICT */ => self.collection(Node::Dict)?,
            0x91 /* FROZENSET */ => self.collection(Node::Set)?,
            b'a' /* APPEND */ => return self.last(1).and_then(|start| self.extend(start, false)),
            b'e' | 0x90 /* APPENDS, ADDITEMS */ => return self.mark().and_then(|start| self.extend(start, false)),
            b's' /* SETITEM */ => return self.last(2).and_then(|start| self.extend(start, true)),
            b'u' /* SETITEMS */ => return self.mark().and_then(|start| self.extend(start, true)),

            b'c' /* GLOBAL */ => self.global_from_lines()?,
            0x93 /* STACK_GLOBAL */ => self.global_from_stack()?,
            b'Q' /* BINPERSID */ => self.pop().map(|id| self.add(Node::Persistent(id)))?,
            b'R' | 0x81 /* REDUCE, NEWOBJ */ => {
                let (arguments, callee) = (self.pop()?, self.pop()?);
                self.call(callee, arguments)
            }
            0x92 /* NEWOBJ_EX */ => {
                let arguments = self.last(2).map(|start| self.tuple_from(start))?;
                self.pop().map(|callee| self.call(callee, arguments))?
            }
            b'i' /* INST */ => {
                let callee = self.global_from_lines()?;
                let arguments = self.mark().map(|start| self.tuple_from(start))?;
                self.call(callee, arguments)
            }
            b'o' /* OBJ */ => {
                let start = self.mark()?;
                let arguments = self.tuple_from((start + 1).min(self.stack.len()));
                self.pop().map(|callee| self.call(callee, arguments))?
            }
            b'b' /* BUILD */ => return self.build(),
            b'S' | b'V' | b'P' | 0x82..=0x84 | 0x97 => {
                let detail = "its pickle uses protocol 0 text, an extension code or an outside buffer. Save it again with \
                     protocol 2 or later.";
                return Err(Fault::unsupported(self.file.name(), detail));
            }
            _ => return Err(self.malformed("an unknown opcode")),
        };
        self.stack.push(pushed);
        Ok(())
    }

    #[cold]
    fn malformed(&self, what: &str) -> Fault {
        Fault::damaged(self.file.name(), format_args!("its pickle has {what} before byte {}", self.input.position()))
    }

    /// Where the last `count` objects start on the stack.
    fn last(&self, count: usize) -> Result<usize> {
        let start = self.stack.len().checked_sub(count).filter(|start| Some(start) >= self.marks.last());
        start.ok_or_else(|| self.malformed("too few operands"))
    }

    fn top(&self) -> Result<Object> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop(&mut self) -> Result<Object> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    /// Where the objects since the last mark start on the stack.
    fn mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| self.malformed("a missing mark"))
    }

    fn add(&mut self, node: Node) -> Object {
        self.heap.nodes.push(node);
        Object::Node(self.heap.nodes.len() as u32 - 1)
    }

    /// Picklers number the objects that they make in order, so an index far ahead is never allocated for.
    fn remember(&mut self, index: u64) -> Result<()> {
        if matches!(self.memo, Memo::All(_)) && index > self.heap.nodes.len() as u64 + 256 {
            return Err(self.malformed("a memo index out of sequence"));
        }
        if self.memo.put(index, self.top()?) {
            self.pin();
        }
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Object> {
        self.memo.get(index).ok_or_else(|| self.malformed("a reference to nothing"))
    }

    fn empty_tuple(&mut self) -> Object {
        self.empty_tuple.unwrap_or_else(|| {
            let tuple = self.tuple_from(self.stack.len());
            self.pin();
            *self.empty_tuple.insert(tuple)
        })
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.input.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        while line.len() as u64 <= INLINE_BYTES {
            match self.input.byte()? {
                b'\n' => return self.hold(line.len() as u64).map(|()| String::from_utf8_lossy(&line).into_owned()),
                byte => line.push(byte),
            }
        }
        Err(self.malformed("an endless line"))
    }

    fn parse_line<T: std::str::FromStr>(&mut self) -> Result<T> {
        self.line()?.parse().map_err(|_| self.malformed("a bad number"))
    }

    fn hold(&mut self, bytes: u64) -> Result<()> {
        self.inline_bytes = self.inline_bytes.saturating_add(bytes);
        limits::PICKLE_TEXT_BYTES.check(self.file.name(), self.inline_bytes)
    }

    fn decimal_integer(&mut self) -> Result<Object> {
        let line = self.line()?;
        let digits = line.trim_end_matches('L');
        Ok(match (digits, digits.parse::<i128>()) {
            ("00" | "01", _) => Object::Bool(digits == "01"),
            (_, Ok(value)) => {
                i64::try_from(value).map_or_else(|_| self.add(Node::BigInt(value.to_le_bytes().into())), Object::Int)
            }
            _ => self.intern(digits).map(|range| self.add(Node::Global(range)))?,
        })
    }

    fn binary_integer(&mut self, length: u64) -> Result<Object> {
        self.hold(length)?;
        let bytes = self.input.take(length as usize)?;
        if length > 8 {
            let node = Node::BigInt(bytes.into());
            return Ok(self.add(node));
        }
        let sign = bytes.last().map_or(0, |&byte| i64::from(byte as i8) >> 8);
        Ok(Object::Int(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte))))
    }

    fn intern(&mut self, text: &str) -> Result<Range<u32>> {
        self.hold(text.len() as u64)?;
        let start = self.heap.text.len() as u32;
        self.heap.text.push_str(text);
        Ok(start..self.heap.text.len() as u32)
    }

    fn blob(&mut self, length: u64) -> Result<Bytes> {
        if length <= INLINE_BYTES {
            self.hold(length + 64)?;
            return Ok(Memory::blob(self.file.name(), self.input.take(length as usize)?.to_vec()));
        }
        let slice = Slice::of(&self.file, self.input.position(), length)?;
        self.input.skip(length).map(|()| slice)
    }

    fn bytes<const N: usize>(&mut self) -> Result<Object> {
        let length = self.unsigned::<N>()?;
        self.blob(length).map(|blob| self.add(Node::Bytes(blob)))
    }

    /// Python 2's strings may be bytes, and those that are not UTF-8 are kept as such.
    fn text<const N: usize>(&mut self) -> Result<Object> {
        let length = self.unsigned::<N>()?;
        if length > INLINE_BYTES {
            return self.blob(length).map(|blob| self.add(Node::LongText(blob)));
        }
        self.hold(length)?;
        let (bytes, start) = (self.input.take(length as usize)?, self.heap.text.len() as u32);
        let node = match str::from_utf8(bytes) {
            Ok(text) => {
                self.heap.text.push_str(text);
                Node::Text(start..start + length as u32)
            }
            Err(_) => Node::Bytes(Memory::blob(self.file.name(), bytes.to_vec())),
        };
        Ok(self.add(node))
    }

    fn tuple_from(&mut self, start: usize) -> Object {
        let first = self.heap.tuples.len() as u32;
        self.heap.tuples.extend(self.stack.drain(start..));
        self.add(Node::Tuple(first..self.heap.tuples.len() as u32))
    }

    fn collection(&mut self, kind: fn(Vec<Object>) -> Node) -> Result<Object> {
        let start = self.mark()?;
        self.members += (self.stack.len() - start) as u64;
        match kind(self.stack.split_off(start)) {
            Node::Dict(entries) if entries.len() % 2 == 1 => Err(self.malformed("a key without a value")),
            node => Ok(self.add(node)),
        }
    }

    /// Moves the objects from `start` on into the container below them.
    fn extend(&mut self, start: usize, are_pairs: bool) -> Result<()> {
        self.members += (self.stack.len() - start) as u64;
        let below = start.checked_sub(1).map(|below| self.stack[below]);
        below.inspect(|&container| self.pin_if_shared(container));
        let container = match below {
            Some(Object::Node(index)) if !are_pairs || (self.stack.len() - start).is_multiple_of(2) => {
                self.heap.nodes.get_mut(index as usize)
            }
            _ => None,
        };
        match (container, are_pairs) {
            (Some(Node::List(items) | Node::Set(items)), false) | (Some(Node::Dict(items)), true) => items,
            (Some(Node::Instance(instance)), false) => &mut instance.appended,
            (Some(Node::Instance(instance)), true) => &mut instance.entries,
            _ => return Err(self.malformed("items without a container")),
        }
        .extend(self.stack.drain(start..));
        Ok(())
    }

    /// What goes into a shared object can be reached through it.
    fn pin_if_shared(&mut self, container: Object) {
        if matches!(container, Object::Node(index) if (index as usize) < self.pinned) {
            self.pin();
        }
    }

    fn global_from_lines(&mut self) -> Result<Object> {
        let (module, name) = (self.line()?, self.line()?);
        self.global(&module, &name)
    }

    fn global_from_stack(&mut self) -> Result<Object> {
        let (name, module) = (self.pop()?, self.pop()?);
        let text =
            |object| self.heap.text(object).map(str::to_owned).ok_or_else(|| self.malformed("a class without a name"));
        let (module, name) = (text(module)?, text(name)?);
        self.global(&module, &name)
    }

    /// Modules that were renamed get one spelling, so that versions and protocols compare equal.
    fn global(&mut self, module: &str, name: &str) -> Result<Object> {
        let module = match module {
            "__builtin__" => "builtins",
            "copy_reg" => "copyreg",
            "pathlib._local" => "pathlib",
            "numpy.core.multiarray" => "numpy._core.multiarray",
            "numpy.core.numeric" => "numpy._core.numeric",
            other => other,
        };
        self.intern(&format!("{module}.{name}")).map(|range| self.add(Node::Global(range)))
    }

    fn call(&mut self, callee: Object, arguments: Object) -> Object {
        let instance = Instance { callee, arguments, state: None, appended: Vec::new(), entries: Vec::new() };
        self.add(Node::Instance(Box::new(instance)))
    }

    fn build(&mut self) -> Result<()> {
        let (state, target) = (self.pop()?, self.top()?);
        self.pin_if_shared(target);
        if let Object::Node(index) = target
            && let Node::Instance(instance) = &mut self.heap.nodes[index as usize]
            && instance.state.replace(state).is_none()
        {
            return Ok(());
        }
        Err(self.malformed("state without an object to take it"))
    }
}
