; The thread pool, and the loop that runs a launch list on it. pool.py mirrors the types.
;
; A launch's items are cut into units, and each thread is dealt a contiguous share of them. A thread claims units from
; the front of its own share, and then from the back of the others'. It reads the launch only after a claim, which
; keeps the launch from ending. So a worker may arrive at any time, or never: nothing waits for threads, only for units.

; function, grid, sizes, the position of its first buffer, the number of its buffers
%Step = type { ptr, i64, ptr, i64, i64 }
; pool, steps, step count, a slot for each buffer, buffers, each thread's scratch,
; rows of addresses by slot, row length, row count, next row, runs, nanoseconds by step or null
%Call = type { ptr, ptr, i64, ptr, ptr, ptr, ptr, i64, i64, i64, i64, ptr }
; unclaimed units as front << 32 | back, step, call, pool, thread number; alone on a pair of cache lines
%Share = type { i64, ptr, ptr, ptr, i64, [11 x i64] }
; threads, nanoseconds to spin, started | owned by a caller | a worker sleeps | unfinished units | shares
%Pool = type { i64, i64, i64, [13 x i64], i64, [15 x i64], i32, [31 x i32], i64, [15 x i64], [0 x %Share] }

declare i64 @llvm.umin.i64(i64, i64)

define internal i64 @unit_count(ptr %pool, ptr %step) {
  %threads = load i64, ptr %pool
  %grid.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %grid = load i64, ptr %grid.at
  %most = mul i64 %threads, 32
  %units = call i64 @llvm.umin.i64(i64 %grid, i64 %most)
  ret i64 %units
}

define internal void @run_items(ptr %call, ptr %step, i64 %thread, i64 %begin, i64 %end) {
  %function = load ptr, ptr %step
  %sizes.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %sizes = load ptr, ptr %sizes.at
  %first.at = getelementptr %Step, ptr %step, i64 0, i32 3
  %first = load i64, ptr %first.at
  %all.at = getelementptr %Call, ptr %call, i64 0, i32 4
  %all = load ptr, ptr %all.at
  %buffers = getelementptr ptr, ptr %all, i64 %first
  %areas.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %areas = load ptr, ptr %areas.at
  %scratch.at = getelementptr ptr, ptr %areas, i64 %thread
  %scratch = load ptr, ptr %scratch.at
  call void %function(ptr %buffers, ptr %sizes, ptr %scratch, i64 %begin, i64 %end)
  ret void
}

; Runs what is left of a share. Each claim takes a third of it: few claims, and small ones near the end.
define internal void @drain(ptr %pool, i64 %thread, i64 %owner) {
entry:
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %owner
  %own = icmp eq i64 %thread, %owner
  br label %look
look:
  %done = phi i64 [0, %entry], [%done, %claim], [%done.next, %work]
  %range = load atomic i64, ptr %share monotonic, align 8
  %front = lshr i64 %range, 32
  %back = and i64 %range, 4294967295
  %left = sub i64 %back, %front
  %empty = icmp eq i64 %left, 0
  br i1 %empty, label %finish, label %claim
claim:
  %rounded = add i64 %left, 2
  %count = udiv i64 %rounded, 3
  %count.high = shl i64 %count, 32
  %without.front = add i64 %range, %count.high
  %without.back = sub i64 %range, %count
  %rest = select i1 %own, i64 %without.front, i64 %without.back
  %outcome = cmpxchg ptr %share, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %work, label %look
work:
  %step.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %step = load ptr, ptr %step.at
  %call.at = getelementptr %Share, ptr %share, i64 0, i32 2
  %call = load ptr, ptr %call.at
  %grid.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %grid = load i64, ptr %grid.at
  %units = call i64 @unit_count(ptr %pool, ptr %step)
  %tail = sub i64 %back, %count
  %low = select i1 %own, i64 %front, i64 %tail
  %high = add i64 %low, %count
  %low.scaled = mul i64 %low, %grid
  %begin = udiv i64 %low.scaled, %units
  %high.scaled = mul i64 %high, %grid
  %end = udiv i64 %high.scaled, %units
  call void @run_items(ptr %call, ptr %step, i64 %thread, i64 %begin, i64 %end)
  %done.next = add i64 %done, %count
  br label %look
finish:
  %idle = icmp eq i64 %done, 0
  br i1 %idle, label %exit, label %report
report:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  atomicrmw sub ptr %unfinished, i64 %done release
  br label %exit
exit:
  ret void
}

define internal void @drain_all(ptr %pool, i64 %thread) {
entry:
  %threads = load i64, ptr %pool
  br label %next
next:
  %owner = phi i64 [%thread, %entry], [%following, %next]
  call void @drain(ptr %pool, i64 %thread, i64 %owner)
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %threads
  %following = select i1 %wraps, i64 0, i64 %after
  %around = icmp eq i64 %following, %thread
  br i1 %around, label %exit, label %next
exit:
  ret void
}

define internal i1 @has_units(ptr %share) {
  %range = load atomic i64, ptr %share seq_cst, align 8
  %front = lshr i64 %range, 32
  %back = and i64 %range, 4294967295
  %some = icmp ne i64 %front, %back
  ret i1 %some
}

; Waits by spinning, then by yielding if a call is under way and another launch is near, and then by sleeping.
define internal ptr @worker(ptr %share) {
entry:
  %pool.at = getelementptr %Share, ptr %share, i64 0, i32 3
  %pool = load ptr, ptr %pool.at
  %thread.at = getelementptr %Share, ptr %share, i64 0, i32 4
  %thread = load i64, ptr %thread.at
  %patience.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %patience = load i64, ptr %patience.at
  %patience.long = mul i64 %patience, 16
  %owned.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 6
  br label %work
work:
  call void @drain_all(ptr %pool, i64 %thread)
  %since = call i64 @nanoseconds()
  br label %poll
poll:
  %dealt = call i1 @has_units(ptr %share)
  br i1 %dealt, label %work, label %spin
spin:
  call void @relax()
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %early = icmp ult i64 %waited, %patience
  br i1 %early, label %poll, label %late
late:
  %owned = load atomic i64, ptr %owned.at monotonic, align 8
  %running = icmp ne i64 %owned, 0
  %hopeful = icmp ult i64 %waited, %patience.long
  %stay = and i1 %running, %hopeful
  br i1 %stay, label %yield, label %announce
yield:
  call void @yield()
  br label %poll
announce:
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %raced = call i1 @has_units(ptr %share)
  br i1 %raced, label %work, label %sleep
sleep:
  call void @sleep_while_set(ptr %asleep)
  br label %work
}

; Takes the pool if no other caller has it, and starts its workers the first time.
define internal i1 @acquire(ptr %pool) {
entry:
  %threads = load i64, ptr %pool
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %refuse, label %try
try:
  %owned.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %outcome = cmpxchg ptr %owned.at, i64 0, i64 1 acquire monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %check, label %refuse
check:
  %started.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %started = load i64, ptr %started.at
  %cold = icmp eq i64 %started, 0
  br i1 %cold, label %start, label %grant
start:
  %thread = phi i64 [1, %check], [%next, %start]
  store i64 1, ptr %started.at
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %thread
  %pool.at = getelementptr %Share, ptr %share, i64 0, i32 3
  store ptr %pool, ptr %pool.at
  %thread.at = getelementptr %Share, ptr %share, i64 0, i32 4
  store i64 %thread, ptr %thread.at
  call void @start_thread(ptr @worker, ptr %share)
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %start, label %grant
grant:
  ret i1 true
refuse:
  ret i1 false
}

define internal void @run_parallel(ptr %pool, ptr %call, ptr %step) {
entry:
  %threads = load i64, ptr %pool
  %units = call i64 @unit_count(ptr %pool, ptr %step)
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store atomic i64 %units, ptr %unfinished monotonic, align 8
  %round = sub i64 %threads, 1
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%next, %deal]
  %front = phi i64 [0, %entry], [%back, %deal]
  %next = add i64 %thread, 1
  %scaled = mul i64 %next, %units
  %rounded = add i64 %scaled, %round
  %back = udiv i64 %rounded, %threads
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %thread
  %step.at = getelementptr %Share, ptr %share, i64 0, i32 1
  store ptr %step, ptr %step.at
  %call.at = getelementptr %Share, ptr %share, i64 0, i32 2
  store ptr %call, ptr %call.at
  %front.high = shl i64 %front, 32
  %range = or i64 %front.high, %back
  store atomic i64 %range, ptr %share release, align 8
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %deal, label %dealt
dealt:
  fence seq_cst
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %asleep = load atomic i32, ptr %asleep.at monotonic, align 4
  %quiet = icmp ne i32 %asleep, 0
  br i1 %quiet, label %wake, label %work
wake:
  store atomic i32 0, ptr %asleep.at seq_cst, align 4
  call void @wake_all(ptr %asleep.at)
  br label %work
work:
  call void @drain_all(ptr %pool, i64 0)
  br label %wait
wait:
  %polls = phi i64 [0, %work], [%polls.next, %spin], [%polls, %yield]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %exit, label %pause
pause:
  %early = icmp ult i64 %polls, 2000
  br i1 %early, label %spin, label %yield
spin:
  call void @relax()
  %polls.next = add i64 %polls, 1
  br label %wait
yield:
  call void @yield()
  br label %wait
exit:
  ret void
}

; Looks up a step's buffers. One that has not moved is not written, so that it stays in the workers' caches.
define internal void @place_buffers(ptr %call, ptr %step, ptr %addresses) {
entry:
  %slots.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %slots = load ptr, ptr %slots.at
  %buffers.at = getelementptr %Call, ptr %call, i64 0, i32 4
  %buffers = load ptr, ptr %buffers.at
  %first.at = getelementptr %Step, ptr %step, i64 0, i32 3
  %first = load i64, ptr %first.at
  %count.at = getelementptr %Step, ptr %step, i64 0, i32 4
  %count = load i64, ptr %count.at
  %end = add i64 %first, %count
  br label %test
test:
  %position = phi i64 [%first, %entry], [%next, %compare], [%next, %write]
  %more = icmp ult i64 %position, %end
  br i1 %more, label %compare, label %exit
compare:
  %next = add i64 %position, 1
  %slot.at = getelementptr i64, ptr %slots, i64 %position
  %slot = load i64, ptr %slot.at
  %address.at = getelementptr ptr, ptr %addresses, i64 %slot
  %address = load ptr, ptr %address.at
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %position
  %buffer = load ptr, ptr %buffer.at
  %same = icmp eq ptr %address, %buffer
  br i1 %same, label %test, label %write
write:
  store ptr %address, ptr %buffer.at
  br label %test
exit:
  ret void
}

; Runs one step, and returns whether the caller now owns the pool. One that cannot have it works alone.
define internal i1 @run_step(ptr %call, ptr %step, i1 %owner) {
entry:
  %pool = load ptr, ptr %call
  %grid.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %grid = load i64, ptr %grid.at
  switch i64 %grid, label %several [i64 0, label %exit  i64 1, label %serial]
several:
  br i1 %owner, label %parallel, label %ask
ask:
  %granted = call i1 @acquire(ptr %pool)
  br i1 %granted, label %parallel, label %serial
parallel:
  call void @run_parallel(ptr %pool, ptr %call, ptr %step)
  ret i1 true
serial:
  call void @run_items(ptr %call, ptr %step, i64 0, i64 0, i64 %grid)
  br label %exit
exit:
  ret i1 %owner
}

define internal i1 @run_steps(ptr %call, ptr %addresses, i1 %owner.first) {
entry:
  %steps.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %steps = load ptr, ptr %steps.at
  %count.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %count = load i64, ptr %count.at
  %times.at = getelementptr %Call, ptr %call, i64 0, i32 11
  %times = load ptr, ptr %times.at
  %profiled = icmp ne ptr %times, null
  br label %test
test:
  %number = phi i64 [0, %entry], [%next, %plain], [%next, %timed]
  %owner = phi i1 [%owner.first, %entry], [%owner.plain, %plain], [%owner.timed, %timed]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %prepare, label %exit
prepare:
  %next = add i64 %number, 1
  %step = getelementptr %Step, ptr %steps, i64 %number
  call void @place_buffers(ptr %call, ptr %step, ptr %addresses)
  br i1 %profiled, label %timed, label %plain
plain:
  %owner.plain = call i1 @run_step(ptr %call, ptr %step, i1 %owner)
  br label %test
timed:
  %before = call i64 @nanoseconds()
  %owner.timed = call i1 @run_step(ptr %call, ptr %step, i1 %owner)
  %after = call i64 @nanoseconds()
  %time = sub i64 %after, %before
  %time.at = getelementptr i64, ptr %times, i64 %number
  store i64 %time, ptr %time.at
  br label %test
exit:
  ret i1 %owner
}

; Runs the steps once or more, each time with the next row of addresses, and returns the nanoseconds taken.
define i64 @run(ptr %call) {
entry:
  %start = call i64 @nanoseconds()
  %rows.at = getelementptr %Call, ptr %call, i64 0, i32 6
  %rows = load ptr, ptr %rows.at
  %length.at = getelementptr %Call, ptr %call, i64 0, i32 7
  %length = load i64, ptr %length.at
  %count.at = getelementptr %Call, ptr %call, i64 0, i32 8
  %count = load i64, ptr %count.at
  %row.at = getelementptr %Call, ptr %call, i64 0, i32 9
  %row.first = load i64, ptr %row.at
  %runs.at = getelementptr %Call, ptr %call, i64 0, i32 10
  %runs = load i64, ptr %runs.at
  br label %again
again:
  %left = phi i64 [%runs, %entry], [%left.next, %again]
  %row = phi i64 [%row.first, %entry], [%row.next, %again]
  %owner = phi i1 [false, %entry], [%owner.next, %again]
  %offset = mul i64 %row, %length
  %addresses = getelementptr ptr, ptr %rows, i64 %offset
  %owner.next = call i1 @run_steps(ptr %call, ptr %addresses, i1 %owner)
  %row.after = add i64 %row, 1
  %row.next = urem i64 %row.after, %count
  %left.next = sub i64 %left, 1
  %more = icmp sgt i64 %left.next, 0
  br i1 %more, label %again, label %finish
finish:
  store i64 %row.next, ptr %row.at
  br i1 %owner.next, label %release, label %exit
release:
  %pool = load ptr, ptr %call
  %owned.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 0, ptr %owned.at release, align 8
  br label %exit
exit:
  %end = call i64 @nanoseconds()
  %time = sub i64 %end, %start
  ret i64 %time
}
