# Example policy for a programming assistant. Copy it and edit it to fit.
# The examples are model-written.
name: coding
description: >-
  Writing, explaining, debugging, reviewing, testing and optimising code in any programming language.
  Also covers algorithms, software design, APIs, databases, version control, build tools and deployment.
allow:
  # Writing code
  - Write a Python function that merges overlapping date ranges.
  - js debounce
  - bash one liner to rename every .jpeg to .jpg
  - regex for a hex colour, 3 or 6 digits
  - I need a React component with a searchable dropdown. The options come from an API. It has to work with the keyboard too.
  - how do i center a div verticaly
  - Port this Perl script to Go
  - pandas group by month and sum
  - How do I save a setting between launches in SwiftUI?
  # Explaining
  - What's the difference between an interface and an abstract class?
  - explain rust lifetimes like I only know Java
  - "What does this do: xs[::-1][:3]"
  - async/await vs threads
  - I've never programmed before. Should I start with Python or JavaScript?
  - what is a closure
  # Debugging
  - "TypeError: 'NoneType' object is not subscriptable, what am I doing wrong"
  - my useEffect fires in an infinite loop
  - Segfault when I free a linked list in C. It only happens with more than one node. Valgrind says invalid read of size 8.
  - why is 0.1 + 0.2 not 0.3
  - CORS error calling my own backend, help
  - "Fix this:\nfor (let i = 0; i <= arr.length; i++) total += arr[i].price;"
  - unity player falls thru the floor after I call MovePosition
  # Review, tests and performance
  - Can you review my pull request for race conditions?
  - Refactor this 200-line method into something readable.
  - is building a query with string concatenation open to sql injection
  - Add type hints and docstrings
  - write pytest cases for a password validator
  - How do I mock fetch in Jest?
  - Our tests pass locally but fail about one run in five on CI. Where do I start looking?
  - My script takes 40 minutes on a 2 GB CSV. How do I profile it?
  - find a memory leak in node
  # Algorithms, design and APIs
  - Implement an LRU cache with O(1) get and put.
  - time complexity of two nested loops where the inner one halves
  - We're four developers with one Django app. Is it worth splitting it into services?
  - when should i use dependancy injection
  - Design REST endpoints for a library booking system
  - Where should I store a JWT refresh token?
  # Databases
  - SQL for the top 3 customers by revenue in each region
  - postgres ignoring my index
  - How do I add a NOT NULL column to a big table without downtime?
  - many to many schema for posts and tags
  # Version control, builds and deployment
  - undo last commit but keep changes
  - I rebased onto the wrong branch and force pushed. Is my work gone?
  - pip can't resolve dependencies after upgrading numpy
  - CMake undefined reference when linking a static lib
  - Set up ESLint and Prettier for a TypeScript monorepo
  - Write a multi-stage Dockerfile for a Spring Boot app.
  - pod stuck in CrashLoopBackOff
  - GitHub Actions workflow that publishes on a tag
  - how do i attach the vscode debugger to a running process
deny:
  # Consumer technology
  - My printer won't connect to wifi
  - Which laptop should I buy for under $900?
  - how do i get back into my instagram account
  - Add page numbers to my Word document
  # The industry and careers
  - What salary should I ask for as a senior developer?
  - Write a LinkedIn post announcing my new job at a startup.
  - Is Microsoft stock a good buy?
  - Write a poem about a lonely programmer
  # Programming words, different task
  - What do I feed a ball python?
  - best time of year to visit Java
  - how to get rust off a bike chain
  - What does the building code say about stair railings?
refusal: I can't help with that one, but I'm happy to help you write, debug or understand code.
